// A suite's overview, and the choice of what the page shows. In a suite, #run-3 is its fourth run.

function suitePage({ title, runs }) {
  const done = runs.filter(run => !run.error), failed = runs.filter(run => run.error);
  const bounds = byTime(addedUp(done.filter(run => run.summary.bound), run => ({ [run.summary.bound]: 1 })));
  const number = (heading, key, show) => ({ title: heading, value: run => run.summary[key], show, style: "number" });
  const chips = [...new Set(done.map(run => run.summary.soc))];
  const columns = [
    { title: "Workload", value: run => run.name, show: (name, run) => element("a", { href: `#run-${runs.indexOf(run)}` }, name), style: "cut" },
    ...chips.length > 1 ? [{ title: "Chip", value: run => run.summary.soc }] : [],
    number("Latency µs", "latency_us", value => fixed(value, 1)),
    { title: "Throughput", value: run => run.summary.tokens_per_s ?? run.summary.samples_per_s, style: "number",
      show: (_, { summary }) => throughput(summary).join(" ").replace(" samples", "").replace("tokens", "tok") + "/s" },
    number("Memory", "peak_memory_bytes", (bytes, run) => size(bytes) + (run.summary.fits ? "" : " (over)")),
    number("Useful", "cube_utilisation", value => percent(value, 0)),
    { title: "Time by cause", value: run => run.summary.bound, show: (_, run) => element("div", { style: "min-width:200px" }, stack(run.causes)) },
    ...done.some(run => run.advice) ? [{
      title: "Largest cut in latency", style: "cut",
      value: run => bestChange(run) ? `${fixed(bestChange(run).gain_percent)}%: ${bestChange(run).title}` : "",
    }] : [],
  ];
  return [
    element("header", {}, element("h1", {}, title, element("span", {}, chips.length ? ` on ${chips.join(", ")}` : ""))),
    failed.map(run => element("div.warning", {}, element("b", {}, `${run.name} failed. `), run.error)),
    figures([
      ["Workloads", fixed(runs.length), failed.length ? `${failed.length} failed` : `${fixed(sum(done, run => run.summary.kernel_count))} kernels`],
      ...bounds.slice(0, 5).map(([cause, count]) => [`Bound by ${causeName(cause)}`, fixed(count), CAUSES[cause][2]]),
    ]),
    section("workloads", "Workloads", "Click a name for its full report.",
      legend(new Set(done.flatMap(run => Object.keys(run.causes)))), table(columns, done, { pageSize: 60, file: "suite.csv" })),
    done.length ? section("latencies", "Latency", "On a logarithmic axis, in the colour of each workload's bound.", latencyChart(done)) : "",
  ];
}

function latencyChart(runs) {
  const times = runs.map(run => run.summary.latency_us), powers = times.map(us => Math.log10(us || 1));
  return chart(80 + 22 * runs.length, place => plot(place, [{
    x: times, y: [...runs.keys()], mode: "markers+text", text: times.map(us => ` ${duration(us)}`), textposition: "middle right",
    marker: { size: 11, color: runs.map(run => causeColour(run.summary.bound ?? "host")) }, hoverinfo: "skip", cliponaxis: false,
  }], {
    xaxis: axis("Latency, µs", { type: "log", dtick: 1, range: [Math.floor(Math.min(...powers)), Math.ceil(Math.max(...powers) + 0.2)] }),
    yaxis: axis("", { tickvals: [...runs.keys()], ticktext: runs.map(run => literal(run.name)), range: [runs.length - 0.5, -0.5], fixedrange: true }),
  }));
}

function show(report) {
  const chosen = report.suite ? report.runs[location.hash.match(/^#run-(\d+)$/)?.[1]] : report.runs[0];
  const run = chosen?.error ? null : chosen, page = document.getElementById("page");
  const jump = id => event => { event.preventDefault(); document.getElementById(id).scrollIntoView(); };
  page.querySelectorAll(".chart").forEach(place => Plotly.purge(place));
  page.replaceChildren(...(run ? runPage(run) : suitePage(report)).flat(2));
  document.getElementById("links").replaceChildren(
    ...report.suite ? [element("a", { href: "#" }, run ? "← All workloads" : "All workloads")] : [],
    ...run ? RUN_LINKS.map(([id, label]) => element("a", { href: `#${id}`, onclick: jump(id) }, label)) : [],
  );
}

const report = JSON.parse(document.getElementById("data").textContent);
show(report);
if (report.suite) addEventListener("hashchange", () => { show(report); scrollTo(0, 0); });
