// What a run, a benchmark or a training step burns. `lines` are the command line's.

import { bars } from "./causes.js";
import { section } from "./elements.js";
import { byTime, percent } from "./format.js";

/** Each part's name, and the cause whose colour it borrows. */
const PARTS = {
  idle: ["Idle power", "launch"],
  cube: ["Cube", "cube"],
  vector: ["Vector", "vector"],
  buffers: ["The cores' buffers", "l1_feed"],
  l2: ["L2", "l2"],
  dram: ["DRAM", "dram"],
  link: ["Links", "link"],
};

export function energySection(summary, lines) {
  if (!summary.energy_j) return [];
  const shares = Object.keys(PARTS).map((part) => [part, summary[`energy_${part}_j`] / summary.energy_j]);
  const rows = byTime(Object.fromEntries(shares))
    .filter(([, share]) => share)
    .map(([part, share]) => [PARTS[part][0], share, PARTS[part][1], percent(share)]);
  const words = lines.map(([, headline, rest]) => `${headline}${rest}. `).join("");
  return section("energy", "Energy", "Energy, an estimate", `${words}It was never checked on a chip.`, bars(rows));
}
