// The page of one run.

const RUN_LINKS = [["attribution", "Time"], ["advice", "Advice"], ["timeline", "Timeline"], ["roofline", "Roofline"], ["memory", "Memory"], ["kernels", "Kernels"], ["decisions", "Compiler"]];

function runPage(run) {
  const { summary } = run;
  const groups = [...groupBy(run.kernels, kernel => kernel.kind).values()].map(members => kernelRow(run, members));
  const kernels = kernelTable(run, groups);
  return [
    element("header", {},
      element("h1", {}, run.name, element("span", {}, ` on ${summary.soc}`)),
      element("div.tags", {}, tags(run).map(text => element("span.tag", {}, text))),
      element("p", {}, verdict(run))),
    run.warnings.map(text => element("div.warning", {}, text)),
    figures(headlines(run)),
    element("div.pair", {},
      section("attribution", "Where the time goes", "Each microsecond of the critical path, by its cause.", attribution(run)),
      section("advice", "What to change",
        run.advice?.suggestions.length ? "Each change was compiled and simulated by itself, so the gains do not add up." : "", advice(run.advice))),
    section("timeline", "Timeline",
      "Drag to zoom, double-click to go back, and click a kernel for its details. A kernel has the colour of its bound, paler off the critical path.",
      timeline(run, kernels.openKernel)),
    element("div.pair", {},
      section("roofline", "Roofline", "Kernels that use the Cube, against the chip's nominal rates. Larger points take longer.", roofline(run, groups)),
      section("memory", "Memory in use", `The plan sets aside ${size(summary.peak_memory_bytes ?? 0)} of ${size(run.chip.dram.usable_bytes)}.`, memoryChart(run))),
    section("kernels", "Kernels", "Busy is the time in which the Cube pipe works, and Useful leaves out its padding. Click a heading to sort, or a row to open it.", kernels),
    section("decisions", "The compiler's decisions", "What each pass did, and why a rule declined.", decisionTable(run), settings(run)),
  ];
}

function tags({ summary, options, params, chip }) {
  const sizes = Object.entries({ batch: summary.batch, ...params }).filter(([, value]) => value !== null);
  const changed = summary.overridden.map(key => `${key} = ${key.split(".").reduce((part, name) => part?.[name], chip)}`);
  const modes = [["precision", "precision"], ["partition", "partition"], ["launch", "launch"], ["cache", "L2"], ["fidelity", "fidelity"]];
  return [
    ...sizes.map(pair => pair.join(" ")),
    ...modes.filter(([key]) => options[key]).map(([key, noun]) => `${options[key]} ${noun}`),
    ...options.streams > 1 ? [`${options.streams} streams`] : [],
    ...changed.length > 6 ? [`${changed.length} chip values changed`] : changed,
  ];
}

/** The change that cuts the latency most. A larger batch gains throughput instead. */
const bestChange = run => run.advice?.suggestions.find(row => row.kind !== "batch");

function verdict(run) {
  const { summary, causes } = run, best = bestChange(run);
  if (!summary.bound) return "This run has no kernels.";
  return [
    element("b", {}, `${percent(causes[summary.bound] / summary.latency_us, 0)} of the latency is spent ${CAUSES[summary.bound][2]}.`),
    best && ` To save ${fixed(best.gain_percent)}% of the latency, ${best.title[0].toLowerCase()}${best.title.slice(1)}.`,
  ];
}

function throughput(summary) {
  const [rate, unit] = summary.ttft_us || summary.tpot_us ? [summary.tokens_per_s, "tokens"] : [summary.samples_per_s, "samples"];
  return [fixed(rate ?? 0, rate < 100 ? 1 : 0), unit];
}

function headlines({ summary, chip }) {
  const [rate, unit] = throughput(summary), error = summary.expected_error_percent;
  return [
    [summary.ttft_us ? "Time to first token" : summary.tpot_us ? "Time per token" : "Latency", duration(summary.latency_us), `${duration(summary.end_to_end_us)} end to end`],
    ["Throughput", rate, `${unit} a second`],
    ["Useful Cube work", percent(summary.cube_utilisation), `of the peak; busy ${percent(summary.cube_busy_share)}`],
    ["DRAM traffic", size(summary.dram_bytes), `at ${fixed(summary.dram_bytes / summary.latency_us / 1000 || 0)} of ${fixed(chip.dram.bandwidth_gb_s)} GB/s`],
    ["Peak memory", size(summary.peak_memory_bytes ?? 0), `${size(summary.weights_bytes ?? 0)} of weights`],
    ["Validated on silicon", percent(summary.validated_share, 0), error === null ? "of the kernel time" : `of the time; error ${fixed(error)}%`],
  ];
}

function figures(rows) {
  return element("div.figures", {}, rows.map(([label, value, note]) => element("div.figure", {}, label, element("b", {}, value), note)));
}

function attribution({ causes, outside, layers, summary }) {
  const rows = byTime(causes).filter(([, us]) => us >= summary.latency_us / 2000).map(([cause, us]) => [
    causeLabel(cause), element("span.soft.cut", {}, CAUSES[cause][2]),
    element("span.number", {}, duration(us)), element("b.number", {}, percent(us / summary.latency_us)),
  ]);
  const beyond = byTime(outside).filter(([, us]) => us >= 0.05).map(([cause, us]) => `${causeName(cause)} ${duration(us)}`).join(", ");
  return [
    stack(causes, { tall: true }),
    element("div.rows.causes", {}, rows),
    element("h3", {}, "Slowest layers"),
    element("div.rows.bars", {}, layers.map(layer => [
      element("span.cut", { title: layer.name }, layer.name), stack(layer.causes, { full: layers[0].time_us }),
      element("span.number", {}, percent(layer.time_us / summary.latency_us)),
    ])),
    beyond && element("p", { style: "margin:12px 0 0" }, `Before the first kernel and after the last: ${beyond}.`),
  ];
}

function advice(found) {
  if (!found) return element("p", {}, "This report was made with --no-advice.");
  const rows = found.suggestions.map(row => element("div.advice", {},
    element("div.gain", {}, `−${fixed(row.gain_percent, 1)}%`, element("div", {}, row.kind === "batch" ? "a sample" : duration(row.latency_us))),
    element("div", {},
      element("b", {}, row.title), element("span.tag", {}, row.changes),
      element("div.soft", {}, row.how.startsWith("--") ? element("code", {}, row.how) : row.how, ` ${row.caveat}`))));
  const tried = found.no_gain.map(row => [`${row.gain_percent > 0 ? "−" : "+"}${fixed(Math.abs(row.gain_percent), 1)}%`, row.title]);
  return [
    rows,
    found.notes.map(note => element("p", {}, note)),
    tried.length ? element("details", { open: rows.length < 6 }, element("summary", {}, `${counted(tried.length, "change")} with no gain`), facts(tried)) : "",
  ];
}

function settings({ options, chip }) {
  const flat = (values, prefix = "") => Object.entries(values).flatMap(([key, value]) =>
    value?.constructor === Object ? flat(value, `${prefix}${key}.`) : [[prefix + key, String(value ?? "")]]);
  return element("details", {}, element("summary", {}, "Every option and chip value"),
    element("div.pair", { style: "align-items:start" }, facts(flat(options)), facts(flat(chip))));
}
