// The page of a capacity search.

import { breakdown } from "./causes.js";
import { cardsOf, command, element, figures, heading, section, warnings } from "./elements.js";
import { counted, distinct, fixed, groupBy, layout, rate } from "./format.js";
import { axis, chart, logAxis, plot } from "./plots.js";
import { requestParts, servingHeadlines } from "./serve.js";
import { numbers, table } from "./table.js";

const COLOURS = { best: "#15865b", sure: "#8a4fd3", "meets the limits": "#2f62d9", "misses a limit": "#9aa5b9" };
const SETTINGS = ["soc", "tp", "pp", "dp", "ep", "max_num_seqs", "max_num_batched_tokens", "serve"];
const MISSES = {
  ttft: "misses TTFT",
  tpot: "misses TPOT",
  overloaded: "overloaded",
  waiting: "users wait",
  sustained: "fails in a longer run",
};

export function capacityPage(answer) {
  const { model, soc, limits, best, sure, verdict, launch, candidates, pruned, warnings: texts } = answer;
  const statistic = limits.percentile ? `p${limits.percentile}` : "mean";
  const metrics = ["ttft", "tpot"].filter((metric) => limits[`${metric}_ms`]);
  const tags = [
    ...metrics.map((metric) => `${statistic} ${metric.toUpperCase()} ≤ ${limits[`${metric}_ms`]} ms`),
    `${limits.chips ? "on" : "up to"} ${counted(limits.max_chips, "chip")}`,
    ...(candidates.length && load(candidates[0]) ? [load(candidates[0])] : []),
    ...candidates.slice(0, 1).map(lengths),
  ];
  const is = (row, other) => other && SETTINGS.every((key) => String(row[key]) === String(other[key]));
  const rows = candidates.map((row) => ({
    ...row,
    outcome: is(row, best) ? "best" : is(row, sure) ? "sure" : row.meets ? "meets the limits" : "misses a limit",
  }));
  const plots = ["ttft", "tpot"].map((metric) => tradeOff(rows, metric, statistic, limits[`${metric}_ms`]));
  return [
    heading(`Capacity for ${model}`, soc, tags, element("b", {}, verdict), launch && command(launch)),
    warnings(texts),
    best ? figures(headlines(best, sure, answer.costs, limits.percentile && statistic)) : [],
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
      "Click a row to see where its requests' time goes, and the command that simulates it.",
      table("candidates.csv", candidateColumns(statistic, limits, rows), rows, { detail }),
    ),
    pruned.length
      ? section(
          "pruned",
          "Left out",
          "Layouts that were left out",
          "Each has the reason why it cannot be the answer.",
          table("pruned.csv", [...layoutColumns(pruned), { title: "Why", value: (row) => row.reason }], pruned),
        )
      : [],
  ];
}

function setup(row) {
  const pool = (prefix) => {
    const sizes = Object.fromEntries(["tp", "pp", "dp", "ep"].map((key) => [key, row[prefix + key]]));
    return (row[`${prefix}replicas`] > 1 ? `${row[`${prefix}replicas`]} × ` : "") + layout(sizes);
  };
  const role = row.pool && row.pool !== "server" ? `${row.pool} ` : "";
  const drafts = row.num_speculative_tokens ? `; ${counted(row.num_speculative_tokens, "draft")}` : "";
  return (row.prefill_tp ? `prefill ${pool("prefill_")}; decode ${pool("")}` : role + pool("")) + drafts;
}

const lengths = (row) =>
  `${counted(row.completed, "request")} of ${fixed(row.total_input_tokens / row.completed)} tokens in and ${fixed(row.total_output_tokens / row.completed)} out`;

function load(row) {
  if (row.request_rate) return `${row.request_rate} requests/s`;
  return row.max_concurrency ? `${counted(row.max_concurrency, "user")} at once` : "";
}

function headlines(best, sure, costs, statistic) {
  const cards = [["Chips", fixed(best.chips), setup(best)]];
  if (sure)
    cards.push(["To be sure", counted(sure.chips, "chip"), [setup(sure), load(sure)].filter(Boolean).join("; ")]);
  const [price, energy] = ["Cost", "Energy estimate"].map((label) => cardsOf(costs.filter(([own]) => own === label)));
  const [throughput, , ...latencies] = servingHeadlines(best, statistic);
  return [...[...cards, ...price, throughput, ...latencies].slice(0, 6), ...energy];
}

function detail(row) {
  const quoted = (word) => (/^[\w.,:=/+-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  const line = row.serve && command(`npusim serve ${row.serve.map(quoted).join(" ")}`);
  return element("div", {}, breakdown(requestParts(row)), line);
}

const layoutColumns = (rows) => [
  { title: "Layout", value: setup },
  ...(distinct(rows.map((row) => row.soc)).length > 1 ? [{ title: "Chip", value: (row) => row.soc }] : []),
  numbers("Chips", 0, (row) => row.chips),
];

function candidateColumns(statistic, limits, rows) {
  const figure = (title, digits, key) => numbers(title, digits, (row) => row[key]);
  const outcome = (row) => (row.meets ? row.outcome : row.misses.map((name) => MISSES[name]).join(", "));
  return [
    ...layoutColumns(rows),
    {
      title: "Outcome",
      value: outcome,
      show: (text, row) =>
        element(
          row.meets ? `span.tag.cut.${row.outcome === "best" ? "best" : "good"}` : "span.tag.cut.notable",
          {},
          text,
        ),
    },
    ...(limits.chips ? [numbers("Load", 2, (row) => row.request_rate ?? row.max_concurrency)] : []),
    ...(rows.some((row) => row.cost_per_hour) ? [figure("Cost an hour", 2, "cost_per_hour")] : []),
    figure("Most sequences", 0, "max_num_seqs"),
    numbers("Most tokens a step", 0, (row) => row.prefill_max_num_batched_tokens ?? row.max_num_batched_tokens),
    figure(`TTFT ms, ${statistic}`, 1, "ttft_ms"),
    figure(`TPOT ms, ${statistic}`, 2, "tpot_ms"),
    figure("Output tokens/s", 1, "output_throughput"),
    figure("Tokens/s a chip", 1, "output_throughput_per_chip"),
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
            `${setup(row)}, ${counted(row.max_num_seqs, "sequence")}<br>${rate(row[key])} ms; ${rate(row.output_throughput_per_chip)} tokens/s a chip`,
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
