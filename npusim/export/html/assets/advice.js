// Changes that were simulated, with those that can be made today first, and among them those that cut the latency.

import { element, facts } from "./elements.js";
import { counted, duration, fixed } from "./format.js";

/**
 * The change that cuts the latency most on the chip as it is. A larger batch gains throughput instead, and
 * another cut into kernels needs those kernels written.
 */
export function bestChange(run) {
  return run.advice?.suggestions.find(
    (row) => row.changes !== "chip" && !["batch", "cost_partition"].includes(row.kind),
  );
}

export const how = (row) => [row.how.startsWith("--") ? element("code", {}, row.how) : row.how, ` ${row.caveat}`];

export function advice(found) {
  if (!found) return element("p", {}, "This report was made with --no-advice.");
  const line = (row) =>
    element(
      "div.advice",
      {},
      element(
        "div.gain",
        {},
        `−${fixed(row.gain_percent, 1)}%`,
        element(
          "div",
          {},
          row.kind === "batch" ? `a sample; a step takes ${duration(row.latency_us)}` : duration(row.latency_us),
        ),
      ),
      element(
        "div",
        {},
        element("b", {}, row.title),
        row.changes && element("span.tag", {}, row.changes),
        element("div.soft", {}, how(row)),
      ),
    );
  const today = found.suggestions
      .filter((row) => row.changes !== "chip")
      .sort((a, b) => (a.kind === "batch") - (b.kind === "batch")),
    chips = found.suggestions.filter((row) => row.changes === "chip");
  const tried = found.no_gain.map((row) => [
    `${row.gain_percent > 0 ? "−" : "+"}${fixed(Math.abs(row.gain_percent), 1)}%`,
    row.title,
  ]);
  return [
    today.map(line),
    chips.length > 0 && [element("h3", {}, "With another chip"), chips.map(line)],
    found.notes.map((note) => element("p.after", {}, note)),
    tried.length > 0 &&
      element(
        "details",
        { open: found.suggestions.length < 5 },
        element("summary", {}, `${counted(tried.length, "change")} with no gain`),
        facts(tried),
      ),
  ];
}
