// Kernels that use the Cube, against the chip's rates.

import { causeColour, causeName } from "./causes.js";
import { choice, element } from "./elements.js";
import { counted, duration, fixed, groupBy } from "./format.js";
import { grouped } from "./groups.js";
import { chart, literal, logAxis, plot } from "./plots.js";

const MOST_POINTS = 2000;
const NO_DRAM = "No kernel that uses the Cube reads or writes DRAM.<br>L2 serves all of their bytes.";

export function roofline(run) {
  const all = grouped(run, run.kernels, "work").filter((group) => group.macs && group.l2);
  const products = all.sort((a, b) => b.time - a.time).slice(0, MOST_POINTS);
  if (!products.length) return element("p", {}, "No kernel of this run uses the Cube.");
  const draw = (level) => plot(place, ...picture(run, products, level));
  const place = chart(330, () => draw("l2"));
  const levels = [
    ["l2", "all bytes that the cores move"],
    ["dram", "DRAM bytes only"],
  ];
  return [element("div.tools", {}, choice("Intensity counts", levels, draw)), place];
}

function picture(run, products, level) {
  const shown = products.filter((group) => group[level]),
    { dram, l2 } = run.chip;
  const intensity = (group) => (2 * group.macs) / group[level],
    rate = (group) => (2 * group.macs) / group.time / 1e6;
  const peaks = new Map(products.map(({ kinds: [kind] }) => [(2 * kind.peak_macs_per_us) / 1e6, kind.dtype]));
  const top = Math.max(...peaks.keys());
  const left = Math.min((top * 100) / l2.bandwidth_gb_s, ...shown.map(intensity)) / 2;
  const right = Math.max((top * 2000) / dram.bandwidth_gb_s, ...shown.map(intensity)) * 2;
  const bottom = Math.min(top / 30, ...shown.map(rate)) / 2;
  const roof = (x, y, color, dash) => ({
    x,
    y,
    mode: "lines",
    line: { color, width: 1.5, dash },
    hoverinfo: "skip",
    showlegend: false,
  });
  const traces = [],
    annotations = [];
  for (const name of level === "l2" ? ["l2", "dram"] : ["dram"]) {
    const gbS = run.chip[name].bandwidth_gb_s;
    const slope = roof(
      [left, (top * 1000) / gbS],
      [(left * gbS) / 1000, top],
      causeColour(name),
      name === level ? "solid" : "dot",
    );
    traces.push({ ...slope, name: `${causeName(name)} ${fixed(gbS)} GB/s`, showlegend: true, legend: "legend2" });
  }
  for (const [peak, dtype] of peaks) {
    traces.push(roof([(peak * 1000) / run.chip[level].bandwidth_gb_s, right], [peak, peak], causeColour("cube")));
    const text = `${literal(dtype)} peak ${fixed(peak)}`,
      font = { color: causeColour("cube") };
    annotations.push({
      x: Math.log10(right),
      y: Math.log10(peak),
      text,
      font,
      xanchor: "right",
      yanchor: "bottom",
      showarrow: false,
    });
  }
  for (const [cause, own] of groupBy(shown, (group) => group.bound)) {
    const size = own.map((group) => 6 + 16 * Math.sqrt(group.time / products[0].time));
    traces.push({
      x: own.map(intensity),
      y: own.map(rate),
      name: causeName(cause),
      mode: "markers",
      hoverinfo: "text",
      marker: { color: causeColour(cause), opacity: 0.8, line: { color: "#fff", width: 1 }, size },
      hovertext: own.map(
        (group) =>
          `${literal(group.name)}<br>${counted(group.count, "kernel")}, ${duration(group.time)}<br>${fixed(rate(group), 1)} TOPS`,
      ),
    });
  }
  if (!shown.length)
    annotations.push({
      text: NO_DRAM,
      xref: "paper",
      yref: "paper",
      x: 0.5,
      y: 0.4,
      showarrow: false,
      bgcolor: "#fff",
      font: { size: 13 },
    });
  const legend2 = { x: 1, y: 0.02, xanchor: "right", yanchor: "bottom", bgcolor: "#ffffffc0" };
  const axes = { xaxis: logAxis("Operations a byte", left, right), yaxis: logAxis("Useful TOPS", bottom, top * 1.8) };
  return [traces, { legend2, ...axes, annotations, showlegend: true }];
}
