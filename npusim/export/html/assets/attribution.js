// Where a run's time goes.

import { breakdown, causeName, stack } from "./causes.js";
import { choice, element } from "./elements.js";
import { byTime, duration, percent } from "./format.js";
import { grouped } from "./groups.js";

const MOST_LAYERS = 6;

/** One split is shown at a time, so that the shares in view add up to the whole. */
export function attribution(run) {
  const holder = element("div");
  const show = (key) => holder.replaceChildren(...breakdown(run[key]));
  show(run.token ? "token" : "causes");
  const beyond = byTime(run.outside)
    .filter(([, us]) => us >= 0.05)
    .map(([cause, us]) => `${causeName(cause)} ${duration(us)}`);
  return [
    run.token &&
      element(
        "div.tools",
        {},
        choice(
          "Split by",
          [
            ["token", "part of the model"],
            ["causes", "hardware cause"],
          ],
          show,
        ),
      ),
    holder,
    beyond.length > 0 &&
      element("p.after", {}, `Not counted, before the first kernel and after the last: ${beyond.join(", ")}.`),
  ];
}

export function slowestLayers(run, openLayer) {
  const layers = grouped(run, run.kernels, "layer")
    .sort((a, b) => b.critical - a.critical)
    .slice(0, MOST_LAYERS);
  return element(
    "div.rows.bars",
    {},
    layers
      .filter((layer) => layer.critical)
      .map((layer) => [
        element(
          "button.plain.link.cut",
          { title: layer.name, onclick: () => openLayer(layer.members[0].pattern) },
          layer.name,
        ),
        stack(layer.path, { full: layers[0].critical }),
        element("span.number", {}, percent(layer.critical / run.summary.latency_us)),
      ]),
  );
}
