// The page of one run.

import { advice, bestChange, how } from "./advice.js";
import { attribution, slowestLayers } from "./attribution.js";
import { bars, causeMeaning } from "./causes.js";
import { decisionTable } from "./decisions.js";
import { cardsOf, element, everyValue, figures, heading, section, warnings } from "./elements.js";
import { energySection } from "./energy.js";
import { byTime, counted, duration, fixed, listed, lowered, percent, range, rate, size } from "./format.js";
import { gbPerSecond, kernelTable } from "./kernels.js";
import { memoryChart } from "./memory.js";
import { precisionSection } from "./precision.js";
import { rankSection } from "./ranks.js";
import { roofline } from "./roofline.js";
import { TIMELINE_HELP, timeline } from "./timeline.js";

export function runPage(run) {
  const { summary } = run,
    kernels = kernelTable(run),
    several = summary.chips > 1;
  const gains = run.advice?.suggestions.length
    ? "Each change was compiled and simulated by itself, so the gains do not add up."
    : "";
  const planned = `The plan sets aside ${size(summary.peak_memory_bytes ?? 0)} of ${size(run.chip.dram.usable_bytes)}${several ? " on the fullest chip" : ""}.`;
  const time = [
    section(
      "attribution",
      "Time",
      summary.tpot_us ? "Where a token's time goes" : "Where the time goes",
      "Each microsecond of the critical path counts once.",
      attribution(run),
    ),
    section(
      "layers",
      "",
      "Slowest layers",
      "The same time by layer, a model's blocks together. Click one for its kernels.",
      slowestLayers(run, kernels.openLayer),
    ),
  ];
  const changes = section("advice", "Advice", "What to change", gains, advice(run.advice));
  return [
    heading(run.name, several ? `${summary.chips} × ${summary.soc}` : summary.soc, tags(run), verdict(run)),
    warnings([
      ...changedChip(run),
      ...run.notes.map(([label, headline, rest]) => `${label}: ${headline}${rest}.`),
      ...run.warnings,
    ]),
    figures([...headlines(run), ...cardsOf(run.energy)]),
    summary.stages ? stageSection(summary.stages) : [],
    gains
      ? element("div.pair", {}, element("div.column", {}, time), changes)
      : [element("div.pair", {}, time), changes],
    run.numerics.length ? precisionSection(run) : [],
    several ? rankSection(run) : [],
    section(
      "timeline",
      "Timeline",
      "Timeline",
      `A kernel has the colour of its bound, paler off the critical path. The rates below are each kernel's mean, as in its row. ${TIMELINE_HELP}`,
      timeline(run, kernels.openKernel),
    ),
    element(
      "div.pair",
      {},
      section(
        "roofline",
        "Roofline",
        "Roofline",
        "Kernels that use the Cube, against the chip's nominal rates. Larger points take longer.",
        roofline(run),
      ),
      section("memory", "Memory", "Memory in use", planned, memoryChart(run)),
    ),
    energySection(summary, run.energy),
    section(
      "kernels",
      "Kernels",
      "Kernels",
      "Busy is the time in which the Cube pipe works, and Useful leaves out its padding. Click a heading to sort, or a row to open it.",
      kernels,
    ),
    section(
      "decisions",
      "Compiler",
      "The compiler's decisions",
      "What each pass did, and why a rule declined.",
      decisionTable(run),
      everyValue("Every option and chip value", run.options, { ...run.chip, system: run.system }),
    ),
  ];
}

function stageSection(stages) {
  const rows = stages.map((stage) => [
    `${stage.name}: ${Number(stage.repeats.toPrecision(4))} × ${duration(stage.each_us)} on ${counted(stage.chips, "chip")}`,
    stage.share,
    stage.bound,
    duration(stage.latency_us),
  ]);
  const lead = "A bar has the colour of its stage's bound. The timeline and the kernels' times show each stage once.";
  return section("stages", "Stages", "Time by stage", lead, bars(rows));
}

function tags({ summary, options, params, has_values: hasValues }) {
  const sizes = Object.entries({ batch: summary.batch, ...params }).filter(([, value]) => value !== null);
  const modes = [
    ["precision", "precision"],
    ["partition", "partition"],
    ["launch", "launch"],
    ["cache", "L2"],
    ["fidelity", "fidelity"],
  ];
  return [
    ...(hasValues && summary.random_weights ? ["values from random weights"] : []),
    ...(summary.chips > 1 ? [summary.layout] : []),
    ...sizes.map((pair) => pair.join(" ").slice(0, 60)),
    ...modes.filter(([key]) => options[key]).map(([key, noun]) => `${options[key]} ${noun}`),
    ...(options.streams > 1 ? [`${options.streams} streams`] : []),
  ];
}

/** A warning, or none. */
export function changedChip({ summary, chip, system }) {
  const value = (key) => key.split(".").reduce((part, name) => part?.[name], { ...chip, system });
  const changes = listed(
    summary.overridden.map((key) => `${key} = ${value(key)}`),
    6,
  );
  const trust = summary.no_range_reason ? ` There is no range for silicon: ${summary.no_range_reason}.` : "";
  return changes ? [`This is not the ${summary.soc} as it ships. Overridden: ${changes}.${trust}`] : [];
}

function verdict(run) {
  const [largest] = byTime(run.token ?? run.causes),
    best = bestChange(run);
  if (!largest) return "This run has no kernels.";
  return [
    element(
      "b",
      {},
      `${percent(largest[1] / run.summary.latency_us, 0)} of the latency is spent ${causeMeaning(largest[0])}.`,
    ),
    best && [
      ` To save ${fixed(best.gain_percent)}%, ${lowered(best.title)}${best.how.startsWith("--") ? ":" : "."} `,
      how(best),
    ],
  ];
}

/** A language model's is in tokens, as on the command line. */
export function throughput(summary) {
  return summary.ttft_us || summary.tpot_us ? [summary.tokens_per_s, "tokens/s"] : [summary.samples_per_s, "samples/s"];
}

function onSilicon(lowUs, highUs, reason, basis) {
  return lowUs
    ? ["On silicon", range(lowUs, highUs), basis]
    : ["On silicon", "No range", reason ?? "none was saved with this run"];
}

function headlines({ summary, chip, token, options, range_basis: basis }) {
  const [perSecond, unit] = throughput(summary),
    { chips, context_tokens: context } = summary,
    each = chips > 1 ? " a chip" : "";
  const isBoth = summary.ttft_us && summary.tpot_us;
  const latency = isBoth
    ? "Latency"
    : summary.ttft_us
      ? "Time to first token"
      : summary.tpot_us
        ? "Time per token"
        : "Latency";
  const [label, span, note] = onSilicon(
    summary.latency_low_us,
    summary.latency_high_us,
    summary.no_range_reason,
    basis,
  );
  const inFlight =
    options.pp > 1 ? `, with ${options.pp} batches in flight and one done every ${duration(summary.period_us)}` : "";
  const dramRate = `at ${fixed(gbPerSecond(summary.dram_bytes / chips, summary.latency_us))} of ${fixed(chip.dram.bandwidth_gb_s)} GB/s`;
  return [
    [latency, duration(summary.latency_us), `${duration(summary.end_to_end_us)} end to end`],
    [label, span, summary.latency_low_us ? `${note}; ${percent(summary.validated_share, 0)} validated` : note],
    ["Throughput", rate(perSecond), chips > 1 ? `${unit} from all chips${inFlight}` : unit],
    token
      ? [
          `KV cache${each}`,
          size(summary.kv_cache_bytes ?? 0),
          context && `at a context of ${counted(context, "token")}`,
        ]
      : [
          "Useful Cube work",
          percent(summary.cube_utilisation),
          `of the peak; busy ${percent(summary.cube_busy_share)}`,
        ],
    [`DRAM traffic${each}`, size(summary.dram_bytes / chips), dramRate],
    [
      "Peak memory",
      size(summary.peak_memory_bytes ?? 0),
      summary.fits === false ? "which does not fit" : `${size(summary.weights_bytes ?? 0)} of weights`,
    ],
  ];
}
