// The page of a serving run.

import { breakdown, causeColour, causeMeaning } from "./causes.js";
import { cardsOf, command, element, everyValue, facts, figures, heading, section, warnings } from "./elements.js";
import { energySection } from "./energy.js";
import { byTime, counted, fixed, layout, percent, range, rate } from "./format.js";
import { axis, chart, plot } from "./plots.js";
import { numbers, table } from "./table.js";

const METRICS = {
  ttft: "Time to first token (TTFT)",
  tpot: "Time per output token (TPOT)",
  itl: "Gap between tokens (ITL)",
  e2el: "Whole request (E2EL)",
};
const PARTS = ["queueing", "prefill", "decode", "link", "host"];
const milliseconds = (ms) => `${rate(ms)} ms`;

export const requestParts = (summary) => Object.fromEntries(PARTS.map((part) => [part, 1000 * summary[`${part}_ms`]]));

const sentence = ([label, headline, rest]) => `${label} ${headline}${rest}.`;

/** The parts of a time to the first token, from the figures that start with `prefix`. */
function firstToken(row, prefix) {
  const times = ["queueing", "transfer", "prefill"].map((part) => [part, 1000 * row[`${prefix}_${part}_ms`]]);
  return Object.fromEntries(times.filter(([part, us]) => us || part !== "transfer"));
}

export function servePage(report) {
  const { summary, requests } = report,
    chips = summary.chips > 1 ? `${summary.chips} × ${summary.soc}` : summary.soc;
  const parts = requestParts(summary),
    [[largest, us]] = byTime(parts);
  const tags = [
    ...(report.layouts.length ? report.layouts : [layout(summary)]),
    `${summary.engine} engine`,
    counted(summary.completed, "request"),
    `up to ${counted(summary.max_num_seqs, "sequence")}`,
  ];
  const cut =
    requests.length < summary.completed
      ? ` These are the first ${fixed(requests.length)}; requests.parquet has all.`
      : "";
  return [
    heading(
      `Serving ${summary.model}`,
      chips,
      tags,
      element("b", {}, report.layouts.length > 1 ? `${sentence(report.findings[0])} ` : ""),
      element("b", {}, `${percent(us / summary.latency_us, 0)} of a request's time is spent ${causeMeaning(largest)}.`),
    ),
    warnings([
      ...report.warnings,
      ...(summary.no_range_reason ? [`There is no range for silicon: ${summary.no_range_reason}.`] : []),
    ]),
    figures([...servingHeadlines(summary), ...cardsOf(report.energy)]),
    report.findings.length
      ? section(
          "limits",
          "Limits",
          "What holds it back",
          "",
          element(
            "div.pair",
            {},
            facts(report.findings.map(([label, headline, rest]) => [label, headline + rest])),
            summary.tail_queueing_ms !== null &&
              element(
                "div",
                {},
                element("h3", {}, "The slowest 1%, until the first token"),
                breakdown(firstToken(summary, "tail")),
              ),
          ),
        )
      : [],
    element(
      "div.pair",
      {},
      section(
        "attribution",
        "Time",
        "Where a request's time goes",
        "The mean request, from when it is sent to its last token.",
        breakdown(parts),
      ),
      section("latencies", "Latencies", "Latencies", "As vllm bench serve defines them.", statistics(summary)),
    ),
    section(
      "distributions",
      "Distributions",
      "Distributions",
      "The share of the requests that took at most this long.",
      distributions(report),
    ),
    section(
      "load",
      "Load",
      "Load over time",
      "The requests that run and that wait on all servers, and the KV cache that a decoding rank uses. A cross marks where requests were first preempted.",
      load(report),
    ),
    energySection(summary, report.energy),
    section(
      "requests",
      "Requests",
      "Requests",
      `Click a heading to sort, or a row to open it.${cut}`,
      requestTable(requests),
    ),
    section(
      "steps",
      "Steps",
      "Steps",
      `${report.steps.length < summary.steps ? `The first and the slowest of ${counted(summary.steps, "step")}. ` : ""}Click one for the command that shows its kernels.`,
      stepTable(report.steps, report.layouts.length > 1),
      everyValue("Every setting and engine value", report.settings, report.engine),
    ),
  ];
}

/** A candidate of a capacity search may have been judged by another `statistic` than the mean. */
export function servingHeadlines(summary, statistic) {
  const latency = (metric) => {
    const low = summary[`${metric}_low_ms`],
      high = summary[`${metric}_high_ms`],
      mean = summary[`mean_${metric}_ms`];
    const note = low
      ? `${range(1000 * low, 1000 * high)} on silicon`
      : `p99 ${milliseconds(summary[`p99_${metric}_ms`])}`;
    if (!mean) return [];
    if (!statistic) return [[`Mean ${metric.toUpperCase()}`, milliseconds(mean), note]];
    return [
      [
        `${statistic} ${metric.toUpperCase()}`,
        milliseconds(summary[`${metric}_ms`]),
        `the mean is ${milliseconds(mean)}`,
      ],
    ];
  };
  return [
    [
      "Output throughput",
      rate(summary.output_throughput),
      `tokens/s; ${rate(summary.output_throughput_per_chip)} a chip`,
    ],
    ["Requests", rate(summary.request_throughput), `a second, for ${rate(summary.duration)} s`],
    ...latency("ttft"),
    ...latency("tpot"),
    ["KV cache at its peak", percent(summary.peak_kv_share), `of ${counted(summary.kv_cache_tokens, "token")}`],
    ["Preemptions", fixed(summary.preemptions), `${percent(summary.prefix_hit_share, 0)} prefix cache hits`],
  ];
}

function statistics(summary) {
  const titles = { mean: "Mean ms", median: "Median ms", std: "Deviation ms", p99: "p99 ms" };
  const columns = Object.entries(titles).map(([key, title]) =>
    numbers(title, 2, (metric) => summary[`${key}_${metric}_ms`]),
  );
  return table(
    "latencies.csv",
    [{ title: "Latency", value: (metric) => METRICS[metric] }, ...columns],
    Object.keys(METRICS).filter((metric) => summary[`mean_${metric}_ms`]),
  );
}

function distributions({ distributions, percentiles }) {
  const picture = (key, times) => (place) =>
    plot(
      place,
      [
        {
          x: times,
          y: percentiles,
          mode: "lines",
          line: { color: causeColour("prefill") },
          hovertemplate: "%{y}% within %{x:,.2f} ms<extra></extra>",
        },
      ],
      {
        xaxis: axis(`${METRICS[key.replace("_ms", "")]}, ms`, { range: [0, 1.05 * times.at(-1)] }),
        yaxis: axis("", { range: [0, 102], ticksuffix: "%" }),
      },
    );
  return element(
    "div.three",
    {},
    Object.entries(distributions).map(([key, times]) => chart(240, picture(key, times))),
  );
}

function load({ levels, summary }) {
  const x = [...levels.time_ms.map((ms) => ms / 1000), summary.duration];
  const line = (name, values, cause, more) => ({
    x,
    y: [...values, values.at(-1)],
    name,
    mode: "lines",
    line: { shape: "hv", color: causeColour(cause) },
    hovertemplate: "%{y:,.1f}",
    ...more,
  });
  const marked = [...levels.preempted.keys()].filter((at) => levels.preempted[at]);
  const traces = [
    line("Running", levels.running, "prefill"),
    ...Object.entries(levels.waiting).map(([name, values], at) =>
      line(name, values, at ? "aicpu" : "decode", { yaxis: "y2" }),
    ),
    line(
      "KV cache, %",
      levels.kv_share.map((share) => 100 * share),
      "host",
      { yaxis: "y3", fill: "tozeroy" },
    ),
    {
      x: marked.map((at) => x[at]),
      y: marked.map((at) => 100 * levels.kv_share[at]),
      customdata: marked.map((at) => levels.preempted[at]),
      name: "Preempted",
      mode: "markers",
      marker: { symbol: "x", color: causeColour("aicpu") },
      yaxis: "y3",
      hovertemplate: "%{customdata}",
    },
  ];
  return chart(400, (place) =>
    plot(place, traces, {
      hovermode: "x",
      xaxis: axis("Time, s", { anchor: "y3" }),
      yaxis: axis("Running", { domain: [0.7, 1], rangemode: "tozero" }),
      yaxis2: axis("Waiting", { domain: [0.35, 0.65], rangemode: "tozero" }),
      yaxis3: axis("KV cache, %", { domain: [0, 0.3], rangemode: "tozero" }),
    }),
  );
}

const figureColumns = (titles, digits) =>
  Object.entries(titles).map(([key, title]) => numbers(title, digits, (row) => row[key]));

function stepTable(steps, hasPools) {
  const columns = [
    ...figureColumns({ step: "Step" }, 0),
    ...(hasPools ? [{ title: "Pool", value: (row) => row.pool }] : []),
    ...figureColumns({ start_ms: "Start ms", duration_ms: "Duration ms" }, 2),
    { title: "Launched as", value: (row) => row.mode },
    ...figureColumns({ sequences: "Sequences", prefill_tokens: "Prompt tokens", decode_tokens: "Decoded tokens" }, 0),
  ];
  const detail = (row) => [
    breakdown(Object.fromEntries(PARTS.slice(1).map((part) => [part, 1000 * row[`${part}_ms`]]))),
    command(row.command),
  ];
  return table("steps.csv", columns, steps, { sortBy: "Duration ms", detail });
}

function requestDetail(row) {
  const first = row.first_queueing_ms === null ? { prefill: 1000 * row.ttft_ms } : firstToken(row, "first");
  const later = `${counted(row.output_tokens - 1, "token")} in ${milliseconds(row.e2el_ms - row.ttft_ms)}`;
  const lost = `${counted(row.recomputed_tokens, "token")} computed again, and ${milliseconds(row.lost_ms)} lost`;
  return [
    element("h3", {}, "Until its first token"),
    breakdown(first),
    facts([
      ["Afterwards", row.output_tokens > 1 && later],
      ["Preemptions", row.preemptions > 0 && row.lost_ms !== null && lost],
    ]),
  ];
}

function requestTable(requests) {
  const counts = {
    request: "Request",
    input_tokens: "Input tokens",
    cached_tokens: "Cached tokens",
    output_tokens: "Output tokens",
    preemptions: "Preemptions",
  };
  const times = { sent_ms: "Sent at ms", ttft_ms: "TTFT ms", tpot_ms: "TPOT ms", e2el_ms: "E2EL ms" };
  return table("requests.csv", [...figureColumns(counts, 0), ...figureColumns(times, 2)], requests, {
    detail: requestDetail,
  });
}
