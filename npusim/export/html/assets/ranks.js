// A run on several chips: what each rank does.

import { element, section } from "./elements.js";
import { counted, groupBy, sum } from "./format.js";
import { memoryPeak } from "./memory.js";
import { numbers, table } from "./table.js";

export function rankSection(run) {
  const rows = run.ranks.map((own) => ({ ...own, kernels: run.kernels.filter((kernel) => kernel.rank === own.rank) }));
  const isCollective = (kernel) => run.kinds[kernel.kind].family === "collective";
  const total = (value) => (row) => sum(row.kernels, value);
  const columns = [
    numbers("Rank", 0, (row) => row.rank),
    numbers(
      "Kernels",
      0,
      total((kernel) => !isCollective(kernel)),
    ),
    numbers(
      "Computing µs",
      1,
      total((kernel) => !isCollective(kernel) * kernel.time),
    ),
    numbers("Collectives", 0, total(isCollective)),
    numbers(
      "On the links µs",
      1,
      total((kernel) => isCollective(kernel) * kernel.time),
      { help: "From when the last rank of a group has come" },
    ),
    numbers(
      "Exchanged MiB",
      2,
      total((kernel) => kernel.link / 2 ** 20),
    ),
    numbers("Memory in use MiB", 1, (row) => memoryPeak(row) / 2 ** 20),
  ];
  const alike = run.summary.chips / rows.length;
  const lead = `${counted(run.summary.chips, "chip")} of ${run.summary.system}.${alike > 1 ? ` Each rank on this page stands for ${alike} that run the same plan.` : ""}`;
  return section(
    "ranks",
    "Ranks",
    "Ranks",
    lead,
    table("ranks.csv", columns, rows),
    collectives(run, run.kernels.filter(isCollective)),
  );
}

function collectives(run, kernels) {
  const kinds = [...groupBy(kernels, (kernel) => run.kinds[kernel.kind].type)];
  const total =
    (value) =>
    ([, own]) =>
      sum(own, value);
  const columns = [
    { title: "Collective", value: ([type]) => type },
    numbers(
      "Count",
      0,
      total(() => 1),
    ),
    numbers(
      "Total µs",
      1,
      total((kernel) => kernel.time),
    ),
    numbers(
      "Exchanged MiB",
      2,
      total((kernel) => kernel.link / 2 ** 20),
    ),
  ];
  return (
    kinds.length > 0 &&
    element(
      "div",
      { id: "collectives" },
      element("h3", {}, "Collectives by kind"),
      table("collectives.csv", columns, kinds, { sortBy: "Total µs" }),
    )
  );
}
