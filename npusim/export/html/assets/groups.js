// Kernels added up into rows. The list of slowest layers and the kernel table are both made of these.

import { addedUp, byTime, distinct, fixed, groupBy, sum } from "./format.js";

const KEYS = { layer: (kernel) => kernel.pattern, work: (kernel) => kernel.kind, nothing: (kernel) => kernel };
const TOTALS = ["time", "busy", "useful", "dram", "l2", "link"];

/** `by` is "layer", where the blocks of a model count together; "work", for equal kernels; or "nothing". */
export function grouped(run, kernels, by) {
  return [...groupBy(kernels, KEYS[by]).values()].map((members) => groupOf(run, members, by));
}

export function groupOf(run, members, by) {
  const causes = addedUp(members, (kernel) => kernel.causes),
    path = addedUp(members, (kernel) => kernel.path);
  return {
    ...Object.fromEntries(TOTALS.map((key) => [key, sum(members, (kernel) => kernel[key])])),
    members,
    causes,
    path,
    critical: sum(Object.values(path)),
    name: nameOf(members, by),
    start: members[0].start,
    count: members.length,
    kinds: distinct(members.map((kernel) => run.kinds[kernel.kind])),
    macs: sum(members, (kernel) => run.kinds[kernel.kind].macs),
    bound: byTime(causes)[0]?.[0] ?? members[0].bound,
  };
}

function nameOf(members, by) {
  const names = distinct(members.map((kernel) => (by === "layer" ? kernel.layer : kernel.name)));
  if (names.length === 1) return names[0];
  const patterns = distinct(members.map((kernel) => kernel.pattern));
  return patterns.length === 1 ? `${patterns[0]} x${names.length}` : `${names[0]} and ${fixed(names.length - 1)} more`;
}
