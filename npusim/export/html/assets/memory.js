// Memory in use over time.

import { choice, element } from "./elements.js";
import { size, sum } from "./format.js";
import { axis, chart, plot, timeUnit } from "./plots.js";

const PARTS = [
  { column: "weights_bytes", label: "Weights", colour: "#8894ab" },
  { column: "kv_cache_bytes", label: "KV cache", colour: "#7d55c7" },
  { column: "hccl_bytes", label: "HCCL buffers", colour: "#0b6e75" },
  { column: "activations_bytes", label: "Activations", colour: "#2f62d9", changes: true },
  { column: "workspace_bytes", label: "Workspace", colour: "#e5ac1f", changes: true },
];

const peakOf = (parts, memory) =>
  Math.max(0, ...memory.time_us.map((_, at) => sum(parts, (part) => memory[part.column][at])));
export const memoryPeak = ({ memory }) => peakOf(PARTS, memory);

export function memoryChart(run) {
  const fullestFirst = [...run.ranks].sort((a, b) => memoryPeak(b) - memoryPeak(a)),
    [unit, scale] = timeUnit(run);
  if (!memoryPeak(fullestFirst[0])) return element("p", {}, "This run has no memory plan.");
  const state = { rank: 0, shown: "all" };

  function draw(change) {
    const { memory } = fullestFirst[Object.assign(state, change).rank];
    const parts = PARTS.filter((part) => memory[part.column].some(Boolean) && (part.changes || state.shown === "all"));
    const [name, bytes] = peakOf(parts, memory) >= 2 ** 32 ? ["GiB", 2 ** 30] : ["MiB", 2 ** 20];
    const traces = parts.map(({ column, label, colour }) => {
      const values = [...memory[column], memory[column].at(-1)];
      return {
        x: [...memory.time_us, run.played_us].map((us) => us / scale),
        y: values.map((value) => value / bytes),
        name: `${label} ${size(Math.max(...values))}`,
        stackgroup: "memory",
        mode: "lines",
        fillcolor: `${colour}b0`,
        line: { shape: "hv", width: 0, color: colour },
        hovertext: values.map((value) => `${label} ${size(value)}`),
        hoverinfo: "text",
      };
    });
    plot(place, traces, { xaxis: axis(`Time, ${unit}`), yaxis: axis(name), hovermode: "x", showlegend: true });
  }

  const place = chart(330, () => draw());
  const ranks = fullestFirst.map(({ rank }, at) => [at, `rank ${rank}`]);
  return [
    element(
      "div.tools",
      {},
      choice(
        "Show",
        [
          ["all", "all memory"],
          ["changes", "what changes"],
        ],
        (shown) => draw({ shown }),
      ),
      ranks.length > 1 && choice("of", ranks, (rank) => draw({ rank })),
    ),
    place,
  ];
}
