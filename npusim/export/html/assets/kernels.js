// The kernel table, and the compiler's decisions.

const PIPES = {
  mte2: ["MTE2: loads", "l2"], mte1: ["MTE1: L1 to L0", "l1_feed"], cube: ["Cube", "cube"], fixpipe: ["FixPipe", "l2"],
  vector_mte2: ["MTE2 of vector cores", "l2"], vector: ["Vector", "vector"], mte3: ["MTE3: stores", "l2"],
  scalar: ["Scalar", "scalar"], vector_scalar: ["Scalar of vector cores", "scalar"],
};

/** One row for some kernels of one kind. */
function kernelRow(run, members) {
  const [first] = members, kind = run.kinds[first.kind], causes = addedUp(members, kernel => kernel.causes);
  const totals = Object.fromEntries(["time", "busy", "useful", "dram", "l2"].map(key => [key, sum(members, kernel => kernel[key])]));
  return {
    ...totals, members, kind, causes, name: first.name, start: first.start, count: members.length,
    macs: kind.macs * members.length, bound: byTime(causes)[0]?.[0] ?? first.bound,
    keywords: [...kind.ops, ...members.flatMap(kernel => [kernel.name, ...kernel.layers])].join(" "),
  };
}

function kernelTable(run, groups) {
  const total = sum(run.kernels, kernel => kernel.time), singles = run.kernels.map(kernel => kernelRow(run, [kernel]));
  const number = (title, value, show, help) => ({ title, value, show, help, style: "number" });
  const ofCube = share => row => row.macs ? share(row) : null;
  const columns = [
    { title: "Kernel", value: row => row.name, style: "cut" },
    { title: "Type", value: row => row.kind.type, show: (type, { kind }) => type + (kind.ops.length > 1 ? ` +${kind.ops.length - 1}` : ""), style: "cut" },
    number("Count", row => row.count, value => fixed(value)),
    number("Start µs", row => row.start, value => fixed(value, 1)),
    number("Each µs", row => row.time / row.count, value => fixed(value, 1)),
    number("Share", row => row.time / total, value => percent(value), "Of all kernel time"),
    { title: "Bound", value: row => row.bound, show: causeLabel },
    number("Busy", ofCube(row => row.busy / row.time), value => percent(value, 0), "The Cube pipe's busy time, over all of the chip's cores"),
    number("Useful", ofCube(row => row.useful / row.time), value => percent(value, 0), "Useful MACs, as a share of the chip's peak"),
    number("DRAM GB/s", row => row.dram / row.time / 1000, value => fixed(value)),
    { title: "Tiling", value: row => row.kind.tiling, style: "cut" },
  ];
  const together = element("input", { type: "checkbox", checked: true, onchange: () => made.setRows(together.checked ? groups : singles) });
  const tools = element("label", {}, together, " Group equal kernels");
  const made = table(columns, groups, { sortBy: 5, detail: kernelDetail, file: "kernels.csv", tools });
  made.openKernel = kernel => {
    together.checked = false;
    made.setRows(singles);
    made.open(singles[run.kernels.indexOf(kernel)]);
  };
  return made;
}

function kernelDetail({ kind, members, causes, time, count, dram, l2 }) {
  const layers = [...new Set(members.flatMap(kernel => kernel.layers))], pipes = addedUp(members, kernel => kernel.pipes);
  const share = (label, us, cause) => [label, us / time, causeColour(cause), `${fixed(us / count, 2)} µs`];
  return element("div.pair", {},
    facts([
      ["Layers", layers.slice(0, 12).join(", ") + (layers.length > 12 ? ` and ${fixed(layers.length - 12)} more` : "")],
      ["Ops", kind.ops.join(" → ")], ["Inputs", kind.input.join("; ")], ["Outputs", kind.output.join("; ")],
      ["Runs on", kind.engine + (kind.blocks ? `, ${counted(kind.blocks, "block")}` : "")], ["Tiling", kind.tiling],
      ["MACs", kind.macs && `${fixed(kind.macs)} useful, ${fixed(kind.issued_macs)} with padding`],
      ["Traffic", `${size(l2 / count)} through L2, ${size(dram / count)} to and from DRAM`],
      ["Ends because", members[0].cut_reason],
    ]),
    element("div", {},
      element("h3", {}, "Time by cause"), bars(byTime(causes).map(([cause, us]) => share(causeName(cause), us, cause))),
      element("h3", {}, "Busy time of each pipe; they overlap"),
      bars(Object.entries(PIPES).filter(([pipe]) => pipes[pipe]).map(([pipe, [label, cause]]) => share(label, pipes[pipe], cause)))));
}

function decisionTable(run) {
  const decisions = [
    ...run.decisions.map(decision => ({ ...decision, outcome: decision.applied ? "applied" : "declined" })),
    ...run.elided.map(({ node, op, reason }) => ({ stage: "planning", rule: op, outcome: "needs no task", layers: [node], detail: reason })),
  ];
  const alike = groupBy(decisions, ({ stage, rule, outcome, detail }) => JSON.stringify([stage, rule, outcome, detail]));
  const rows = [...alike.values()].map(members => ({ ...members[0], count: members.length, layers: [...new Set(members.flatMap(own => own.layers))] }));
  const columns = [
    { title: "Pass", value: row => row.stage },
    { title: "Rule", value: row => row.rule },
    { title: "Outcome", value: row => row.outcome, show: text => element("span.tag.cut", { style: text === "declined" ? "background:#fdeccb" : "" }, text) },
    { title: "Times", value: row => row.count, show: value => fixed(value), style: "number" },
    { title: "What, or why not", value: row => row.detail },
    { title: "Layers", value: row => row.layers.join(", "), style: "cut" },
  ];
  return table(columns, rows, { pageSize: 12, file: "decisions.csv", detail: row => facts([["Layers", row.layers.join(", ")]]) });
}
