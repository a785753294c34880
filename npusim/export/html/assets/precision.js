// What --check-precision found: each layer against fp32.

import { element, facts, section } from "./elements.js";
import { duration, listed, percent } from "./format.js";
import { numbers, table } from "./table.js";

export function precisionSection({ summary, numerics }) {
  const inPercent = (key) => (row) => (row[key] === null ? null : 100 * row[key]);
  const columns = [
    { title: "Layer", value: (row) => row.layer, cut: true },
    { title: "Op", value: (row) => row.op },
    { title: "Dtype", value: (row) => row.dtype },
    numbers("Largest value", 2, (row) => row.largest_value, { help: "In fp32. fp16 ends at 65,504" }),
    numbers("Not finite %", 1, inPercent("not_finite_share")),
    numbers("Error %", 3, inPercent("relative_error"), {
      help: "The norm of the difference over the norm in fp32. It is empty for a layer that overflows",
      blank: (row) => (row.not_finite_share ? Number.POSITIVE_INFINITY : null),
    }),
    numbers("Cosine", 5, (row) => row.cosine),
    {
      title: "Keep its dtype",
      value: (row) => (row.keep ? "keep" : ""),
      show: (text) => element("span.tag.notable", {}, text),
    },
  ];
  const error = (share) => (share === null ? "not finite" : percent(share, 3));
  const change = summary.cured_latency_us / summary.latency_us - 1,
    cost = `${change < 0 ? "" : "+"}${percent(change)}`;
  const found = facts([
    ["Error of the worst output", error(summary.output_error)],
    ["First overflow", summary.first_overflow ?? "none"],
    ["Layers to keep in their own dtype", listed(summary.keep_dtype ?? [], 12)],
    [
      "With those kept",
      summary.cured_latency_us &&
        `an error of ${error(summary.cured_error)}, and a latency of ${duration(summary.cured_latency_us)}, against ${duration(summary.latency_us)} now (${cost})`,
    ],
  ]);
  const lead = "Each result as the plan computes it, against the same in fp32, in the model's order.";
  return section(
    "precision",
    "Precision",
    "Precision",
    lead,
    found,
    table("precision.csv", columns, numerics, { pageSize: 10 }),
  );
}
