// The page of a comparison. Its words and tables are the command line's.

import { causeName } from "./causes.js";
import { element, facts, heading, section, warnings } from "./elements.js";
import { axis, chart, plot } from "./plots.js";
import { numbers, table } from "./table.js";

const SLOWER = "#c42b3a",
  QUICKER = "#15865b";
const MOST_BARS = 20;

export function diffPage(report) {
  const { listings, remarks, of_suites: ofSuites } = report;
  const [beside, below] = [true, false].map((isShort) =>
    listings.filter(([[title]]) => ["Setting", "Figure"].includes(title) === isShort).map(listing),
  );
  const notes = facts(remarks.map(([line, details]) => [line, details.map((text) => element("div", {}, text))]));
  const changes = section(
    "changes",
    "Changes",
    ofSuites ? "The change of each workload" : "The change by cause",
    "Red is slower in B.",
    bars(report),
  );
  return [
    heading(report.title, "", report.sides, element("b", {}, `${report.headline.replace("->", "→")}.`)),
    warnings(report.failures.map((text) => `Failed: ${text}`)),
    beside.length ? element("div.pair", {}, changes, element("div.column", {}, beside)) : changes,
    remarks.length ? section("why", "Why", "Why", "", notes) : [],
    below,
  ];
}

function bars({ changes, of_suites: ofSuites }) {
  const largest = changes.toSorted((a, b) => Math.abs(b[1]) - Math.abs(a[1])).slice(0, MOST_BARS);
  const names = largest.map(([name]) => (ofSuites ? name.replaceAll("<", "&lt;") : causeName(name)));
  const trace = {
    x: largest.map(([, change]) => change),
    y: names,
    type: "bar",
    orientation: "h",
    marker: { color: largest.map(([, change]) => (change > 0 ? SLOWER : QUICKER)) },
    hovertemplate: "%{x:+,.1f}<extra></extra>",
  };
  return chart(110 + 24 * largest.length, (place) =>
    plot(place, [trace], {
      showlegend: false,
      xaxis: axis(ofSuites ? "Change in latency, %" : "Change, µs"),
      yaxis: axis("", { type: "category", autorange: "reversed", automargin: true }),
    }),
  );
}

function listing([headers, rows]) {
  const columns = headers.map((header, at) => {
    const title = header.replace(/^>/, "").replace(/ us$/, " µs");
    if (!header.endsWith(" us")) return { title, value: (row) => row[at] };
    const signed = (text, row) => (row[at].startsWith("+") ? `+${text}` : text);
    return numbers(title, 1, (row) => Number(row[at].replaceAll(",", "")), { show: signed });
  });
  const [name] = headers,
    id = name.toLowerCase().split(" ")[0];
  return section(id, name.split(" ")[0], name, "", table(`${id}.csv`, columns, rows));
}
