// A suite's overview.

import { bestChange } from "./advice.js";
import { causeColour, causeMeaning, causeName, legend, stack } from "./causes.js";
import { element, figures, heading, section, warnings } from "./elements.js";
import { addedUp, byTime, distinct, duration, fixed, sum } from "./format.js";
import { axis, chart, literal, logAxis, plot } from "./plots.js";
import { changedChip, throughput } from "./run.js";
import { numbers, table } from "./table.js";

export function suitePage({ title, runs }) {
  const done = runs.filter((run) => !run.error),
    failed = runs.filter((run) => run.error);
  const bounds = byTime(
    addedUp(
      done.filter((run) => run.summary.bound),
      (run) => ({ [run.summary.bound]: 1 }),
    ),
  );
  const chips = distinct(done.map((run) => run.summary.soc)),
    timed = done.filter((run) => run.summary.latency_us);
  const changed = distinct(done.flatMap(changedChip));
  return [
    heading(title, chips.join(", "), []),
    warnings([...failed.map((run) => [element("b", {}, `${run.name} failed. `), run.error]), ...changed]),
    figures([
      [
        "Workloads",
        fixed(runs.length),
        failed.length ? `${failed.length} failed` : `${fixed(sum(done, (run) => run.summary.kernel_count))} kernels`,
      ],
      ...bounds
        .slice(0, 5)
        .map(([cause, count]) => [`Bound by ${causeName(cause)}`, fixed(count), causeMeaning(cause)]),
    ]),
    section(
      "workloads",
      "Workloads",
      "Workloads",
      "Low and High are the range on silicon. Click a name for its full report, which says how sure that is.",
      legend(done.flatMap((run) => Object.keys(run.causes))),
      table("suite.csv", columnsOf(runs, done), done, { pageSize: 60 }),
    ),
    timed.length
      ? section(
          "latencies",
          "Latency",
          "Latency",
          "On a logarithmic axis, in the colour of each workload's bound, with the range for silicon.",
          latencyChart(timed),
        )
      : [],
  ];
}

function columnsOf(runs, done) {
  const figure = (title, digits, key, scale = 1) =>
    numbers(title, digits, ({ summary }) => (summary[key] === null ? null : summary[key] * scale));
  const varies = (value) => distinct(done.map(value)).length > 1;
  const optional = [
    { title: "Chip", value: (run) => run.summary.soc },
    numbers("Chips", 0, (run) => run.summary.chips),
  ];
  const gain = (run) => {
    const best = bestChange(run) ?? run.advice?.suggestions.find((row) => row.kind !== "batch");
    return best ? `${fixed(best.gain_percent)}%: ${best.title}` : "None was found";
  };
  return [
    {
      title: "Workload",
      value: (run) => run.name,
      show: (name, run) => element("a", { href: `#run-${runs.indexOf(run)}` }, name),
      cut: true,
    },
    ...optional.filter((column) => varies(column.value)),
    figure("Latency µs", 1, "latency_us"),
    figure("Low µs", 0, "latency_low_us"),
    figure("High µs", 0, "latency_high_us"),
    numbers("Throughput", 1, (run) => throughput(run.summary)[0]),
    { title: "Unit", value: (run) => throughput(run.summary)[1] },
    figure("Memory MiB", 1, "peak_memory_bytes", 2 ** -20),
    ...(done.some((run) => !run.summary.fits)
      ? [{ title: "Fits", value: (run) => (run.summary.fits ? "yes" : "no") }]
      : []),
    figure("Useful %", 0, "cube_utilisation", 100),
    {
      title: "Bound",
      value: ({ summary }) => summary.bound && causeName(summary.bound),
      show: (text, run) => element("div.bound", {}, stack(run.causes), text),
    },
    ...(done.some((run) => run.advice) ? [{ title: "Largest cut in latency", value: gain, cut: true }] : []),
  ];
}

function latencyChart(runs) {
  const [times, lows, highs] = ["latency_us", "latency_low_us", "latency_high_us"].map((key) =>
    runs.map(({ summary }) => summary[key] ?? summary.latency_us),
  );
  const rows = [...runs.keys()],
    colours = runs.map((run) => causeColour(run.summary.bound));
  const reach = {
    array: highs.map((us, at) => us - times[at]),
    arrayminus: lows.map((us, at) => times[at] - us),
    color: "#9aa5b9",
    thickness: 1.5,
  };
  const traces = [
    { x: times, y: rows, mode: "markers", marker: { size: 11, color: colours }, error_x: reach, hoverinfo: "skip" },
    {
      x: highs,
      y: rows,
      mode: "text",
      text: times.map((us) => `   ${duration(us)}`),
      textposition: "middle right",
      hoverinfo: "skip",
      cliponaxis: false,
    },
  ];
  return chart(80 + 22 * runs.length, (place) =>
    plot(place, traces, {
      showlegend: false,
      xaxis: logAxis("Latency, µs", Math.min(...lows) / 1.5, Math.max(...highs) * 2.5),
      yaxis: axis("", {
        tickvals: rows,
        ticktext: runs.map((run) => literal(run.name)),
        range: [runs.length - 0.5, -0.5],
        fixedrange: true,
      }),
    }),
  );
}
