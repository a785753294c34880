// The page of a capacity search.

import { breakdown } from "./causes.js";
import { element, figures, heading, section, warnings } from "./elements.js";
import { counted, fixed, groupBy, layout, rate } from "./format.js";
import { axis, chart, logAxis, plot } from "./plots.js";
import { requestParts, servingHeadlines } from "./serve.js";
import { numbers, table } from "./table.js";

const COLOURS = { best: "#15865b", "meets the limits": "#2f62d9", "misses a limit": "#9aa5b9" };
const SETTINGS = ["tp", "pp", "dp", "ep", "max_num_seqs", "max_num_batched_tokens"];

export function capacityPage({ model, soc, limits, best, verdict, launch, candidates, pruned, warnings: texts }) {
  const statistic = limits.percentile ? `p${limits.percentile}` : "mean";
  const metrics = ["ttft", "tpot"].filter((metric) => limits[`${metric}_ms`]);
  const tags = [
    ...metrics.map((metric) => `${statistic} ${metric.toUpperCase()} ≤ ${fixed(limits[`${metric}_ms`])} ms`),
    `up to ${counted(limits.max_chips, "chip")}`,
  ];
  const rows = candidates.map((row) => ({
    ...row,
    outcome: SETTINGS.every((key) => row[key] === best?.[key])
      ? "best"
      : row.meets
        ? "meets the limits"
        : "misses a limit",
  }));
  const plots = ["ttft", "tpot"].map((metric) => tradeOff(rows, metric, statistic, limits[`${metric}_ms`]));
  return [
    heading(`Capacity for ${model}`, soc, tags, element("b", {}, verdict), launch && element("code.block", {}, launch)),
    warnings(texts),
    best ? figures([["Chips", fixed(best.chips), layout(best)], ...servingHeadlines(best).slice(0, 5)]) : [],
    rows.length
      ? section(
          "trade-off",
          "Trade-off",
          "Throughput against latency",
          "Each point is a candidate. Those left of both limits hold.",
          element("div.pair", {}, plots),
        )
      : [],
    section(
      "candidates",
      "Candidates",
      "Candidates",
      "Click a row to see where its requests' time goes.",
      table("candidates.csv", candidateColumns(statistic), rows, { detail: (row) => breakdown(requestParts(row)) }),
    ),
    pruned.length
      ? section(
          "pruned",
          "Left out",
          "Layouts that were left out",
          "These were not simulated.",
          table("pruned.csv", [...layoutColumns(), { title: "Why", value: (row) => row.reason }], pruned),
        )
      : [],
  ];
}

const layoutColumns = () => [{ title: "Layout", value: layout }, numbers("Chips", 0, (row) => row.chips)];

function candidateColumns(statistic) {
  const figure = (title, digits, key) => numbers(title, digits, (row) => row[key]);
  const outcome = (row) =>
    row.meets ? row.outcome : `misses ${row.misses.join(" and ").toUpperCase().replace("AND", "and")}`;
  return [
    ...layoutColumns(),
    figure("Most sequences", 0, "max_num_seqs"),
    figure("Most tokens a step", 0, "max_num_batched_tokens"),
    figure(`TTFT ms, ${statistic}`, 1, "ttft_ms"),
    figure(`TPOT ms, ${statistic}`, 2, "tpot_ms"),
    figure("Output tokens/s", 1, "output_throughput"),
    figure("Tokens/s a chip", 1, "output_throughput_per_chip"),
    {
      title: "Outcome",
      value: outcome,
      show: (text, row) =>
        element(row.meets ? `span.tag.cut.${row.outcome === "best" ? "best" : "good"}` : "span.tag.cut", {}, text),
    },
  ];
}

function tradeOff(all, metric, statistic, limit) {
  const key = `${metric}_ms`,
    rows = all.filter((row) => row[key]),
    times = [...rows.map((row) => row[key]), ...(limit ? [limit] : [])];
  if (!rows.length) return element("p", {}, `No candidate has a ${metric.toUpperCase()}.`);
  const groups = groupBy(rows, (row) => row.outcome);
  const traces = Object.keys(COLOURS)
    .reverse()
    .filter((name) => groups.has(name))
    .map((name) => {
      const own = groups.get(name);
      return {
        x: own.map((row) => row[key]),
        y: own.map((row) => row.output_throughput_per_chip),
        name,
        mode: "markers",
        hoverinfo: "text",
        marker: {
          color: COLOURS[name],
          size: name === "best" ? 16 : 9,
          symbol: name === "best" ? "star" : "circle",
          line: { color: "#fff", width: 1 },
        },
        hovertext: own.map(
          (row) =>
            `${layout(row)}, ${counted(row.max_num_seqs, "sequence")}<br>${rate(row[key])} ms; ${rate(row.output_throughput_per_chip)} tokens/s a chip`,
        ),
      };
    });
  const top = 1.15 * Math.max(...rows.map((row) => row.output_throughput_per_chip));
  if (limit)
    traces.push({
      x: [limit, limit],
      y: [0, top],
      name: "limit",
      mode: "lines",
      line: { color: "#c42b3a", dash: "dot", width: 1.5 },
      hoverinfo: "skip",
    });
  return chart(320, (place) =>
    plot(place, traces, {
      showlegend: true,
      xaxis: logAxis(`${metric.toUpperCase()} in ms, ${statistic}`, Math.min(...times) / 1.5, 1.5 * Math.max(...times)),
      yaxis: axis("Output tokens/s a chip", { range: [0, top] }),
    }),
  );
}
