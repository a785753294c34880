// The page of a serving run.

import { breakdown, causeColour, causeMeaning } from "./causes.js";
import { element, everyValue, figures, heading, section, warnings } from "./elements.js";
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

export function servePage(report) {
  const { summary, requests } = report,
    chips = summary.chips > 1 ? `${summary.chips} × ${summary.soc}` : summary.soc;
  const parts = requestParts(summary),
    [[largest, us]] = byTime(parts);
  const tags = [
    layout(summary),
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
      element("b", {}, `${percent(us / summary.latency_us, 0)} of a request's time is spent ${causeMeaning(largest)}.`),
    ),
    warnings([
      ...report.warnings,
      ...(summary.no_range_reason ? [`There is no range for silicon: ${summary.no_range_reason}.`] : []),
    ]),
    figures(servingHeadlines(summary)),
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
      "Sequences in a step, requests that wait, and the KV cache in use. With several replicas, their mean.",
      load(report),
    ),
    section(
      "requests",
      "Requests",
      "Requests",
      `Click a heading to sort.${cut}`,
      requestTable(requests),
      everyValue("Every setting and engine value", report.settings, report.engine),
    ),
  ];
}

export function servingHeadlines(summary) {
  const latency = (metric) => {
    const low = summary[`${metric}_low_ms`],
      high = summary[`${metric}_high_ms`],
      mean = summary[`mean_${metric}_ms`];
    const note = low
      ? `${range(1000 * low, 1000 * high)} on silicon`
      : `p99 ${milliseconds(summary[`p99_${metric}_ms`])}`;
    return [
      `Mean ${metric.toUpperCase()}`,
      mean ? milliseconds(mean) : "None",
      mean ? note : "each request has one token",
    ];
  };
  return [
    [
      "Output throughput",
      rate(summary.output_throughput),
      `tokens/s; ${rate(summary.output_throughput_per_chip)} a chip`,
    ],
    ["Requests", rate(summary.request_throughput), `a second, for ${rate(summary.duration)} s`],
    latency("ttft"),
    latency("tpot"),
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
    Object.keys(METRICS),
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
  const traces = [
    line("Running", levels.sequences, "prefill"),
    line("Waiting", levels.waiting, "decode"),
    line(
      "KV cache, %",
      levels.kv_share.map((share) => 100 * share),
      "attention",
      { yaxis: "y2", fill: "tozeroy" },
    ),
  ];
  return chart(320, (place) =>
    plot(place, traces, {
      hovermode: "x",
      xaxis: axis("Time, s", { anchor: "y2" }),
      yaxis: axis("Requests", { domain: [0.4, 1], rangemode: "tozero" }),
      yaxis2: axis("KV cache, %", { domain: [0, 0.32], rangemode: "tozero" }),
    }),
  );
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
  const columns = (titles, digits) =>
    Object.entries(titles).map(([key, title]) => numbers(title, digits, (row) => row[key]));
  return table("requests.csv", [...columns(counts, 0), ...columns(times, 2)], requests);
}
