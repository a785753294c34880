// Plotly's settings.

import { element } from "./elements.js";

const AXIS = { gridcolor: "#eef1f6", linecolor: "#cdd4e0", zeroline: false, automargin: true };

/** Plotly reads a few HTML tags in its labels. */
export const literal = (text) =>
  text.slice(0, 200).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
export const axis = (title, settings) => ({ ...AXIS, title: { text: title, standoff: 6 }, ...settings });

/** A logarithmic axis with ticks that are written out, and at least two of them however narrow it is. */
export function logAxis(title, low, high) {
  const [from, to] = [Math.log10(low), Math.log10(Math.max(high, 5 * low))],
    ticks = [];
  for (let power = Math.floor(from); power <= to; power++) {
    ticks.push(...(to - from > 3 ? [1] : [1, 2, 5]).map((step) => step * 10 ** power));
  }
  const ticktext = ticks.map((tick) => tick.toLocaleString("en-US", { maximumSignificantDigits: 1 }));
  return axis(title, { type: "log", range: [from, to], tickvals: ticks, ticktext });
}

/** The unit in which a run's times read best, as its name and its microseconds. */
export const timeUnit = (run) => (run.summary.end_to_end_us >= 1e4 ? ["ms", 1e3] : ["µs", 1]);

/** A place for a plot. `draw` is called once it is in the page, and so has a width. */
export function chart(height, draw) {
  const place = element("div.chart", { style: `height:${height}px` });
  queueMicrotask(() => draw(place));
  return place;
}

export function plot(place, traces, layout, settings) {
  const common = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#566176" },
    margin: { l: 10, r: 10, t: 26, b: 10 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: "#141c2b", bordercolor: "#141c2b", font: { color: "#fff" }, align: "left" },
    hovermode: "closest",
    autosize: true,
  };
  const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  return Plotly.react(
    place,
    traces,
    { ...common, ...layout },
    { displaylogo: false, showTips: false, modeBarButtons, ...settings },
  );
}

/** Fits the charts that are in the page to their places. Plotly's own way fails on those that have left it. */
export function resizeCharts() {
  for (const place of document.querySelectorAll(".chart.js-plotly-plot")) Plotly.Plots.resize(place);
}
