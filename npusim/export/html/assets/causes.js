// Times split by cause. The causes, with their names and colours, come with the data.

import { report } from "./data.js";
import { element } from "./elements.js";
import { byTime, duration, percent, sum } from "./format.js";

const look = (cause) => report.causes[cause] ?? { name: String(cause), colour: "#6b7280", meaning: `on ${cause}` };
export const causeName = (cause) => look(cause).name;
export const causeColour = (cause) => look(cause).colour;
export const causeMeaning = (cause) => look(cause).meaning;

/** Black or white, whichever reads better on a colour. One of them always has a contrast of 4.5 to 1. */
export function inkOn(colour) {
  const linear = (at) => ((Number.parseInt(colour.slice(at, at + 2), 16) / 255 + 0.055) / 1.055) ** 2.4;
  return 0.2126 * linear(1) + 0.7152 * linear(3) + 0.0722 * linear(5) > 0.179 ? "#000" : "#fff";
}

export function causeLabel(cause) {
  return element("span.cut", {}, element("span.dot", { style: `background:${causeColour(cause)}` }), causeName(cause));
}

export const legend = (causes) => element("div.legend", {}, [...new Set(causes)].sort().map(causeLabel));

/** A bar split by cause. `full` is the time that fills its width. */
export function stack(causes, { full = sum(Object.values(causes)), tall = false } = {}) {
  const parts = byTime(causes)
    .filter(([, us]) => us)
    .map(([cause, us]) =>
      element(
        "span",
        {
          style: `width:${(100 * us) / full}%;background:${causeColour(cause)};color:${inkOn(causeColour(cause))}`,
          title: `${causeName(cause)}: ${duration(us)}`,
        },
        tall && us / full > 0.16 ? `${causeName(cause)} ${percent(us / full, 0)}` : "",
      ),
    );
  return element(tall ? "div.stack.tall" : "div.stack", {}, parts);
}

/** A bar and a line for each cause. The shares are rounded so that they add up to 100.0%. */
export function breakdown(causes) {
  const times = byTime(causes),
    total = sum(times, ([, us]) => us) || 1;
  const exact = times.map(([, us]) => (1000 * us) / total),
    tenths = exact.map(Math.floor);
  const byRemainder = [...exact.keys()]
    .filter((at) => exact[at])
    .sort((a, b) => exact[b] - tenths[b] - (exact[a] - tenths[a]));
  for (const at of byRemainder.slice(0, 1000 - sum(tenths))) tenths[at]++;
  const rows = times.map(([cause, us], at) => [
    causeLabel(cause),
    element("span.soft.cut", {}, causeMeaning(cause)),
    element("span.number", {}, duration(us)),
    element("b.number", {}, percent(tenths[at] / 1000)),
  ]);
  return [stack(causes, { tall: true }), element("div.rows.causes", {}, rows)];
}

/** Rows of a label, a bar as long as a share in a cause's colour, and a figure. */
export function bars(rows) {
  return element(
    "div.rows.bars",
    {},
    rows.map(([label, share, cause, text]) => [
      element("span.cut", {}, label),
      element(
        "div.stack.track",
        {},
        element("span", { style: `width:${100 * share}%;background:${causeColour(cause)}` }),
      ),
      element("span.number", {}, text),
    ]),
  );
}
