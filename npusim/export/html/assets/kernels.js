// The kernel table, and a kernel's details.

import { bars, causeLabel, causeName } from "./causes.js";
import { choice, element, facts } from "./elements.js";
import { addedUp, byTime, counted, distinct, duration, fixed, listed, size } from "./format.js";
import { grouped, groupOf } from "./groups.js";
import { numbers, table } from "./table.js";

const PIPES = {
  mte2: ["MTE2: loads", "port"],
  mte1: ["MTE1: L1 to L0", "l1_feed"],
  cube: ["Cube", "cube"],
  fixpipe: ["FixPipe", "port"],
  vector_mte2: ["MTE2 of vector cores", "port"],
  vector: ["Vector", "vector"],
  mte3: ["MTE3: stores", "port"],
  scalar: ["Scalar", "scalar"],
  vector_scalar: ["Scalar of vector cores", "scalar"],
};
const SHARE = "Latency %";
const SUMMED = ["Count", "Total µs", SHARE];
const MOST_KINDS = 3;

export const gbPerSecond = (bytes, us) => (us ? bytes / us / 1000 : 0);
const typeOf = (kind) => kind.type + (kind.ops.length > 1 ? ` +${kind.ops.length - 1}` : "");
const each = (row, text) => distinct(row.kinds.map(text)).join(", ");

/** Of a layer's kernels, those that convert its operands have tilings too, but nobody asks for them. */
function tilingOf({ kinds }) {
  const products = kinds.filter((kind) => kind.macs);
  const tilings = distinct((products.length ? products : kinds).map((kind) => kind.tiling)).filter(Boolean);
  return tilings.length > 1 ? `${tilings.length} different ones` : (tilings[0] ?? "");
}

function columnsOf(run) {
  const ofCube = (key) => (row) => (row.macs ? (100 * row[key]) / row.time : null);
  const rank = { title: "Rank", value: (row) => listed(distinct(row.members.map((kernel) => kernel.rank)), 4) };
  return [
    { title: "Name", value: (row) => row.name, cut: true },
    { title: "Type", value: (row) => each(row, typeOf), cut: true },
    ...(run.ranks.length > 1 ? [rank] : []),
    numbers("Count", 0, (row) => row.count),
    numbers("Start µs", 1, (row) => row.start),
    numbers("Each µs", 1, (row) => row.time / row.count),
    numbers("Total µs", 1, (row) => row.time),
    numbers(SHARE, 1, (row) => (100 * row.critical) / run.summary.latency_us, {
      help: "Its part of the critical path, with the gaps before it",
    }),
    { title: "Bound", value: (row) => causeName(row.bound), show: (_, row) => causeLabel(row.bound) },
    numbers("Busy %", 0, ofCube("busy"), { help: "The Cube pipe's busy time, over all of the chip's cores" }),
    numbers("Useful %", 0, ofCube("useful"), { help: "Useful MACs, as a share of the chip's peak" }),
    numbers("DRAM GB/s", 0, (row) => gbPerSecond(row.dram, row.time), {
      help: "The mean over the kernel, its start-up included",
    }),
    { title: "Tiling", value: tilingOf, cut: true },
  ];
}

/** It also has `openLayer(pattern)` and `openKernel(kernel)`. */
export function kernelTable(run) {
  const columns = columnsOf(run),
    groups = {};
  let by = "layer";

  /** Kernels are filtered and then grouped, so that a row holds only what matches. */
  function rows(filter) {
    groups[by] ??= grouped(run, run.kernels, by);
    if (!filter) return [...groups[by]];
    const matches = (kernel) => {
      const { ops, tiling, family } = run.kinds[kernel.kind];
      const bound = causeName(family === "collective" ? "link" : kernel.bound);
      return [kernel.name, ...kernel.layers, ...ops, tiling ?? "", bound].some(filter.text);
    };
    const kept = groups[by].flatMap((group) => {
      const own = group.members.filter(matches);
      return own.length || !filter.row(group) ? own : group.members;
    });
    return grouped(run, kept, by);
  }

  function total(matching) {
    const all = groupOf(
      run,
      matching.flatMap((row) => row.members),
      by,
    );
    const summed = columns.filter((column) => SUMMED.includes(column.title));
    return { Name: "Total", ...Object.fromEntries(summed.map((column) => [column.title, column.value(all)])) };
  }

  const tools = choice(
    "Group by",
    [
      ["layer", "layer"],
      ["work", "equal work"],
      ["nothing", "nothing"],
    ],
    (value) => {
      by = value;
      made.refresh();
    },
  );
  const made = table("kernels.csv", columns, rows, {
    sortBy: SHARE,
    detail: (row) => kernelDetail(run, row),
    total,
    tools,
  });
  return Object.assign(made, {
    openLayer(pattern) {
      by = tools.control.value = "layer";
      made.open("", (row) => row.members[0].pattern === pattern);
    },
    openKernel: (kernel) => made.open(kernel.name, (row) => row.members.includes(kernel)),
  });
}

export function waitOf(kernel) {
  if (kernel.follows)
    return `On stream ${kernel.stream}, it followed ${kernel.after} after ${duration(kernel.gap)} of launch time.`;
  return `On stream ${kernel.stream}, it waited for ${kernel.after}${kernel.gap ? `, and the stream stood idle for ${duration(kernel.gap)}` : ""}.`;
}

export function kernelDetail(run, { members }) {
  const works = grouped(run, members, "work").sort((a, b) => b.time - a.time);
  return [
    works.slice(0, MOST_KINDS).map((work) => [works.length > 1 && element("h4", {}, work.name), workDetail(work)]),
    works.length > MOST_KINDS &&
      element("p", {}, `Group by equal work to see the other ${fixed(works.length - MOST_KINDS)}.`),
  ];
}

function workDetail({ kinds: [kind], members, causes, time, count, dram, l2, link }) {
  const pipes = addedUp(members, (kernel) => kernel.pipes);
  const share = (label, us, cause) => [label, us / time, cause, `${fixed(us / count, 2)} µs`];
  const busy = Object.entries(pipes).map(([pipe, us]) => share(PIPES[pipe]?.[0] ?? pipe, us, PIPES[pipe]?.[1]));
  return element(
    "div.pair",
    {},
    facts([
      ["Start", count === 1 && waitOf(members[0])],
      ["Layers", listed(distinct(members.flatMap((kernel) => kernel.layers)), 8)],
      ["Ops", kind.ops.join(" → ")],
      ["Inputs", kind.input.join("; ")],
      ["Outputs", kind.output.join("; ")],
      ["Runs on", kind.engine + (kind.blocks ? `, ${counted(kind.blocks, "block")}` : "")],
      ["Tiling", kind.tiling],
      ["MACs", kind.macs && `${fixed(kind.macs)} useful, ${fixed(kind.issued_macs)} with padding`],
      [
        "Traffic",
        l2 &&
          `${size(l2 / count)} through L2; ${size(dram / count)} to and from DRAM, at ${fixed(gbPerSecond(dram, time))} GB/s`,
      ],
      ["Links", link && `${size(link / count)}, at ${fixed(gbPerSecond(link, time), 1)} GB/s`],
      ["Ends because", members[0].cut_reason],
    ]),
    element(
      "div",
      {},
      element("h3", {}, "Time by cause"),
      bars(byTime(causes).map(([cause, us]) => share(causeName(cause), us, cause))),
      busy.length > 0 && [element("h3", {}, "Busy time of each pipe; they overlap"), bars(busy)],
    ),
  );
}
