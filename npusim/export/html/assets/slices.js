// What the timeline draws. Only what is in view counts, and slices too thin to see are merged.

import { addedUp, byTime, groupBy } from "./format.js";
import { gbPerSecond } from "./kernels.js";

const SLICES_ACROSS = 500,
  STEPS_ACROSS = 300;
const LEAST_GAP_US = 1;

/** The slices of some ranks, by lane. With several ranks, only their streams have lanes. */
export function lanesOf(run, ranks) {
  const several = ranks.length > 1,
    shown = new Set(ranks.map(({ rank }) => rank));
  const slices = several ? [] : [...ranks[0].activity];
  for (const kernel of run.kernels.filter(({ rank }) => shown.has(rank))) {
    const lane = several ? `Rank ${kernel.rank}, stream ${kernel.stream}` : `Stream ${kernel.stream}`;
    const { name, start, time, bound, gap } = kernel;
    slices.push({ lane, name, start, time, bound, kernel, pale: !Object.keys(kernel.path).length });
    if (gap >= LEAST_GAP_US)
      slices.push({
        lane,
        name: kernel.follows ? "launch" : `waits for ${kernel.after}`,
        start: start - gap,
        time: gap,
        idle: true,
        kernel,
      });
  }
  const key = (lane) => (lane === "Host" ? "" : lane);
  const lanes = groupBy(
    slices.sort((a, b) => a.start - b.start),
    (slice) => slice.lane,
  );
  return new Map([...lanes].sort(([a], [b]) => key(a).localeCompare(key(b), "en", { numeric: true })));
}

/** The slices between two times. Thin neighbours become one, in the colour of most of their time. */
export function merged(slices, from, to) {
  const least = (to - from) / SLICES_ACROSS,
    runs = [];
  const visible = slices.filter(
    (slice) => slice.start < to && slice.start + slice.time > from && !(slice.idle && slice.time < least),
  );
  if (visible.length <= SLICES_ACROSS) return visible;
  for (const slice of visible) {
    const open = runs.at(-1);
    if (open && slice.time < least && open[0].time < least && slice.start < open[0].start + least) open.push(slice);
    else runs.push([slice]);
  }
  return runs.map((members) =>
    members.length === 1
      ? members[0]
      : {
          lane: members[0].lane,
          name: "",
          count: members.length,
          start: members[0].start,
          time: members.at(-1).start + members.at(-1).time - members[0].start,
          bound: byTime(addedUp(members, (slice) => ({ [slice.bound]: slice.time })))[0][0],
          pale: members.every((slice) => slice.pale),
        },
  );
}

/** The steps of a rate, as [start, GB/s, end]. Each kernel adds its mean rate, the one in its row, while it runs. */
export function rateSteps(kernels, level) {
  const changes = kernels
    .filter((kernel) => kernel[level])
    .flatMap((kernel) => {
      const rate = gbPerSecond(kernel[level], kernel.time);
      return [
        [kernel.start, rate],
        [kernel.start + kernel.time, -rate],
      ];
    })
    .sort((a, b) => a[0] - b[0]);
  let rate = 0;
  return changes.map(([time, change], at) => {
    rate += change;
    return [time, Math.max(0, rate), changes[at + 1]?.[0] ?? time];
  });
}

/** The steps between two times, as [time, rate]. Where they are dense, their mean over even spans. */
export function smoothed(all, from, to) {
  const steps = all.filter(([start, , end]) => start <= to && end >= from);
  if (steps.length <= 4 * STEPS_ACROSS) return steps.length ? [...steps, [steps.at(-1)[2], steps.at(-1)[1]]] : [];
  const span = (to - from) / STEPS_ACROSS,
    means = new Array(STEPS_ACROSS).fill(0);
  for (const [start, rate, end] of steps) {
    for (let at = Math.max(0, Math.floor((start - from) / span)); at < STEPS_ACROSS && from + at * span < end; at++) {
      means[at] += (rate * (Math.min(end, from + (at + 1) * span) - Math.max(start, from + at * span))) / span;
    }
  }
  return [...means, means.at(-1)].map((mean, at) => [from + at * span, mean]);
}
