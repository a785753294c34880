// The page of a training step.

import { advice } from "./advice.js";
import { breakdown, causeColour, causeMeaning } from "./causes.js";
import { cardsOf, command, element, everyValue, figures, heading, section, warnings } from "./elements.js";
import { energySection } from "./energy.js";
import { byTime, fixed, groupBy, percent } from "./format.js";
import { axis, chart, plot } from "./plots.js";
import { numbers, table } from "./table.js";

const GIB = 2 ** 30;
/** The cause whose colour each kind of work borrows. */
const WORK = { forward: "compute", backward: "dram", inputs: "dram", weights: "port", optimiser: "optimizer" };
const MEMORY = {
  weights: "weights",
  gradients: "port",
  optimizer: "optimizer",
  activations: "compute",
  hccl: "bubble",
};

export function trainPage(report) {
  const { summary, candidates } = report,
    [[largest, us]] = byTime(report.causes_us);
  const omitted = report.omitted_passes ? ` The ${fixed(report.omitted_passes)} in the middle are left out.` : "";
  return [
    heading(
      `Training ${summary.model}`,
      `${fixed(summary.chips)} × ${summary.soc}`,
      report.tags,
      element("b", {}, `${percent(us / summary.latency_us, 0)} of a step is spent ${causeMeaning(largest)}.`),
    ),
    warnings(report.warnings),
    figures(cardsOf(report.headlines)),
    element(
      "div.pair",
      {},
      section("attribution", "Time", "Where a step's time goes", "On the busiest stage.", breakdown(report.causes_us)),
      section("memory", "Memory", "Memory by stage", "The peak on one chip of each stage.", memory(report)),
    ),
    section(
      "timeline",
      "Timeline",
      "The pipeline",
      `Each bar is one micro-batch's pass. Drag to zoom.${omitted}`,
      timeline(report),
    ),
    candidates.length
      ? section(
          "candidates",
          "Candidates",
          "Candidates",
          "This page shows the quickest. Click a row for its time by cause, and the command that simulates it.",
          candidateTable(report),
        )
      : [],
    report.advice
      ? section("advice", "Advice", "What would make it faster", "Each was simulated alone.", advice(report.advice))
      : [],
    energySection(summary, report.energy),
    section(
      "kernels",
      "Kernels",
      "Kernels and collectives",
      "Those of one chip of each stage, over the step. The first of equal layers stands for them all.",
      kernelTable(report.kernels),
    ),
    section(
      "launch",
      "Launch",
      "Launching it",
      "MindSpeed's arguments, to which you add those of the model and the data; and the command that simulates it.",
      command(report.launch),
      command(report.command),
      everyValue("Every setting and figure", report.settings, summary),
    ),
  ];
}

function memory({ stages, summary }) {
  const x = stages.map((row) => row.stage),
    usable = summary.usable_bytes / GIB;
  const traces = Object.entries(MEMORY).map(([part, cause]) => ({
    x,
    y: stages.map((row) => row[`${part}_bytes`] / GIB),
    name: part,
    type: "bar",
    marker: { color: causeColour(cause) },
    hovertemplate: "%{y:.1f} GiB",
  }));
  const line = { color: causeColour("aicpu"), dash: "dot", width: 1.5 };
  return chart(230, (place) =>
    plot(place, traces, {
      barmode: "stack",
      xaxis: axis("Stage", { type: "category" }),
      yaxis: axis("GiB; the line is the chip's"),
      shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: usable, y1: usable, line }],
    }),
  );
}

/** The replicas' exchanges overlap the passes, so they are thin bars below them. */
function timeline({ passes, summary }) {
  const traces = [...groupBy(passes, (row) => row.kind)].map(([kind, rows]) => ({
    base: rows.map((row) => row.start_ms),
    x: rows.map((row) => row.duration_ms),
    y: rows.map((row) => row.stage + (kind in WORK ? 0 : 0.42)),
    width: kind in WORK ? 0.66 : 0.14,
    hovertext: rows.map((row) => {
      const which = row.chunk === null ? "" : ` of micro-batch ${row.micro_batch}, chunk ${row.chunk}`;
      return `${kind}${which}: ${fixed(row.duration_ms, 1)} ms`;
    }),
    hoverinfo: "text",
    name: kind,
    type: "bar",
    orientation: "h",
    marker: { color: causeColour(WORK[kind] ?? "link"), line: { width: 0 } },
  }));
  return chart(Math.min(700, 110 + 34 * summary.pp), (place) =>
    plot(place, traces, {
      barmode: "overlay",
      xaxis: axis("Time, ms", { range: [0, summary.step_ms], tickformat: "," }),
      yaxis: axis("Stage", { range: [summary.pp - 0.4, -0.5], dtick: Math.ceil(summary.pp / 16), showgrid: false }),
    }),
  );
}

const text = (title, key) => ({ title, value: (row) => row[key] });

function candidateTable({ candidates, causes_us }) {
  const columns = [
    text("Layout", "layout"),
    { title: "Schedule", value: (row) => (row.pp > 1 ? row.schedule : "") },
    numbers("Micro-batch", 0, (row) => row.micro_batch_size),
    text("Recomputed", "recompute"),
    numbers("Step ms", 1, (row) => row.step_ms),
    numbers("MFU %", 1, (row) => 100 * row.mfu),
    numbers("Memory GiB", 1, (row) => row.peak_memory_bytes / GIB),
  ];
  const detail = (row) => [
    breakdown(Object.fromEntries(Object.keys(causes_us).map((cause) => [cause, 1000 * row[`${cause}_ms`]]))),
    command(row.command),
  ];
  return table("candidates.csv", columns, candidates, { detail });
}

function kernelTable(kernels) {
  const columns = [
    text("Name", "name"),
    text("Pass", "direction"),
    text("Type", "type"),
    numbers("Each µs", 1, (row) => row.duration_us),
    numbers("Count", 0, (row) => row.count),
    numbers("Total ms", 1, (row) => row.total_ms),
  ];
  return table("kernels.csv", columns, kernels, { sortBy: "Total ms" });
}
