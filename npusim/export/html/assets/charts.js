// Plotly's settings, the roofline and the memory chart.

const AXIS = { gridcolor: "#eef1f6", linecolor: "#cdd4e0", zeroline: false, automargin: true };
const MOST_POINTS = 2000;
const MEMORY_PARTS = [
  ["weights_bytes", "Weights", "#8894ab"],
  ["kv_cache_bytes", "KV cache", "#7d55c7"],
  ["activations_bytes", "Activations", "#2f62d9"],
  ["workspace_bytes", "Workspace", "#e5ac1f"],
];

/** Plotly reads a few HTML tags in its labels. */
const literal = text => text.slice(0, 200).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const axis = (title, settings) => ({ ...AXIS, title: { text: title, standoff: 6 }, ...settings });

/** A place for a plot. `draw` is called once it is in the page, and so has a width. */
function chart(height, draw) {
  const place = element("div.chart", { style: `height:${height}px` });
  queueMicrotask(() => draw(place));
  return place;
}

function plot(place, traces, layout) {
  const common = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#626e82" },
    margin: { l: 10, r: 10, t: 26, b: 10 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: "#141c2b", bordercolor: "#141c2b", font: { color: "#fff" }, align: "left" },
    hovermode: "closest",
  };
  const modeBarButtons = [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d", "toImage"]];
  return Plotly.react(place, traces, { ...common, ...layout }, { responsive: true, displaylogo: false, showTips: false, modeBarButtons });
}

/** The unit in which a run's times read best, as its name and its microseconds. */
const timeUnit = run => run.summary.end_to_end_us >= 1e4 ? ["ms", 1e3] : ["µs", 1];

function roofline(run, groups) {
  const products = groups.filter(group => group.macs && group.l2).sort((a, b) => b.time - a.time).slice(0, MOST_POINTS);
  if (!products.length) return element("p", {}, "No kernel of this run uses the Cube.");
  const level = element("select", { ariaLabel: "Traffic" },
    element("option", { value: "l2" }, "all bytes that the cores move"), element("option", { value: "dram" }, "DRAM bytes only"));
  const draw = place => plot(place, ...rooflinePlot(run, products.filter(group => group[level.value]), products, level.value));
  const place = chart(330, draw);
  level.onchange = () => draw(place);
  return [element("label.tools", {}, "Intensity counts", level), place];
}

function rooflinePlot(run, shown, products, level) {
  const intensity = group => 2 * group.macs / group[level], rate = group => 2 * group.macs / group.time / 1e6;
  const peaks = new Map(products.map(({ kind }) => [2 * kind.peak_macs_per_us / 1e6, kind.dtype]));
  const top = Math.max(...peaks.keys()), { dram, l2 } = run.chip;
  const left = Math.min(top * 100 / l2.bandwidth_gb_s, ...shown.map(intensity)) / 2;
  const right = Math.max(top * 2000 / dram.bandwidth_gb_s, ...shown.map(intensity)) * 2;
  const bottom = Math.min(top / 30, ...shown.map(rate)) / 2;
  const roof = (x, y, color, dash) => ({ x, y, mode: "lines", line: { color, width: 1.5, dash }, hoverinfo: "skip", showlegend: false });
  const label = (x, y, text, color, xanchor) => ({ x: Math.log10(x), y: Math.log10(y), text, font: { color }, xanchor, yanchor: "bottom", showarrow: false });
  const traces = [], annotations = [];
  for (const [name, { bandwidth_gb_s }] of level === "l2" ? [["l2", l2], ["dram", dram]] : [["dram", dram]]) {
    const ridge = top * 1000 / bandwidth_gb_s;
    const slope = roof([left, ridge], [left * bandwidth_gb_s / 1000, top], causeColour(name), name === level ? "solid" : "dot");
    traces.push({ ...slope, name: `${causeName(name)} ${fixed(bandwidth_gb_s)} GB/s`, showlegend: true, legend: "legend2" });
  }
  for (const [peak, dtype] of peaks) {
    traces.push(roof([peak * 1000 / run.chip[level].bandwidth_gb_s, right], [peak, peak], causeColour("cube")));
    annotations.push(label(right, peak, `${literal(dtype)} peak ${fixed(peak)}`, causeColour("cube"), "right"));
  }
  for (const [cause, own] of groupBy(shown, group => group.bound)) {
    traces.push({
      x: own.map(intensity), y: own.map(rate), name: causeName(cause), mode: "markers", hoverinfo: "text",
      marker: { color: causeColour(cause), opacity: 0.8, line: { color: "#fff", width: 1 }, size: own.map(group => 6 + 16 * Math.sqrt(group.time / products[0].time)) },
      hovertext: own.map(group => `${literal(group.name)}<br>${counted(group.count, "kernel")}, ${duration(group.time)}<br>${fixed(rate(group), 1)} TOPS`),
    });
  }
  const range = (low, high) => ({ type: "log", range: [Math.log10(low), Math.log10(high)], dtick: 1 });
  const legend2 = { x: 1, y: 0.02, xanchor: "right", yanchor: "bottom", bgcolor: "#ffffffc0" };
  return [traces, { legend2, xaxis: axis("Operations a byte", range(left, right)), yaxis: axis("Useful TOPS", range(bottom, top * 1.8)), annotations, showlegend: true }];
}

function memoryChart(run) {
  const { memory, summary } = run, [unit, scale] = timeUnit(run);
  const parts = MEMORY_PARTS.filter(([column]) => memory[column].some(Boolean));
  if (!parts.length) return element("p", {}, "This run has no memory plan.");
  const shown = element("select", { ariaLabel: "Memory" }, element("option", {}, "all memory"), element("option", {}, "what changes"));
  const draw = place => {
    const [name, bytes] = summary.peak_memory_bytes >= 2 ** 32 && !shown.selectedIndex ? ["GiB", 2 ** 30] : ["MiB", 2 ** 20];
    const traces = parts.filter(part => !shown.selectedIndex || MEMORY_PARTS.indexOf(part) > 1).map(([column, label, colour]) => ({
      x: [...memory.time_us, summary.end_to_end_us].map(us => us / scale),
      y: [...memory[column], memory[column].at(-1)].map(value => value / bytes),
      name: label, stackgroup: "memory", mode: "lines", line: { shape: "hv", width: 0, color: colour }, fillcolor: `${colour}b0`,
      hovertemplate: `%{y:,.2f} ${name}`,
    }));
    plot(place, traces, { xaxis: axis(`Time, ${unit}`), yaxis: axis(name), hovermode: "x", showlegend: true });
  };
  const place = chart(330, draw);
  shown.onchange = () => draw(place);
  return [element("label.tools", {}, "Show", shown), place];
}
