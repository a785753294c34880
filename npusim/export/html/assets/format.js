// Elements and figures. Strings become text nodes, never markup.

const CAUSES = {
  cube: ["Cube", "#2f62d9", "multiplying, padding included"],
  vector: ["Vector", "#17a673", "in the Vector unit"],
  l1_feed: ["L1 feed", "#35aecb", "moving tiles from L1 to L0"],
  l2: ["L2", "#e5ac1f", "on transfers that L2 serves"],
  dram: ["DRAM", "#e8702a", "on transfers to and from DRAM"],
  pcie: ["PCIe", "#9c6b4a", "on copies to and from the host"],
  scalar: ["Scalar", "#8fae2e", "in the Scalar unit"],
  launch: ["Launch", "#8894ab", "starting kernels and cores"],
  event_wait: ["Event wait", "#c3cad8", "waiting for another stream"],
  imbalance: ["Imbalance", "#dd7fb6", "waiting for the slowest core"],
  aicpu: ["AICPU", "#d63c4a", "in ops that no AI Core runs"],
  link: ["Link", "#0b8a8f", "in collectives between chips"],
  host: ["Host", "#7d55c7", "waiting for the host's calls"],
};
const causeName = cause => CAUSES[cause][0];
const causeColour = cause => CAUSES[cause][1];

function element(name, properties, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(document.createElement(tag), classes.length ? { className: classes.join(" ") } : {}, properties);
  made.append(...children.flat(Infinity).filter(child => child || child === 0));
  return made;
}

const sum = (items, value = item => item) => items.reduce((total, item) => total + value(item), 0);
const byTime = times => Object.entries(times).sort((a, b) => b[1] - a[1]);
const fixed = (value, digits = 0) => value.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const percent = (share, digits = 1) => `${fixed(100 * (share || 0), digits)}%`;
const counted = (count, noun) => `${fixed(count)} ${noun}${count === 1 ? "" : "s"}`;

function duration(us) {
  return us >= 1e6 ? `${fixed(us / 1e6, 3)} s` : us >= 1e3 ? `${fixed(us / 1e3, 3)} ms` : `${fixed(us, 1)} µs`;
}

function size(bytes) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(bytes) / 10)));
  return `${fixed(bytes / 1024 ** power, power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) (groups.get(key(item)) ?? groups.set(key(item), []).get(key(item))).push(item);
  return groups;
}

function addedUp(items, times) {
  const total = {};
  for (const item of items) for (const [name, us] of Object.entries(times(item))) total[name] = (total[name] ?? 0) + us;
  return total;
}

function causeLabel(cause) {
  return element("span.cut", {}, element("span.dot", { style: `background:${causeColour(cause)}` }), causeName(cause));
}

function legend(causes) {
  return element("div.legend", {}, Object.keys(CAUSES).filter(cause => causes.has(cause)).map(causeLabel));
}

/** A bar split by cause. `full` is the time that fills its width. */
function stack(causes, { full = sum(Object.values(causes)), tall = false } = {}) {
  const parts = byTime(causes).map(([cause, us]) => element(
    "span",
    { style: `width:${100 * us / full}%;background:${causeColour(cause)}`, title: `${causeName(cause)}: ${duration(us)}` },
    tall && us / full > 0.15 ? `${causeName(cause)} ${percent(us / full, 0)}` : "",
  ));
  return element(tall ? "div.stack.tall" : "div.stack", {}, parts);
}

/** Rows of a label, a bar as long as a share, and a figure. */
function bars(rows) {
  return element("div.rows.bars", {}, rows.map(([label, share, colour, text]) => [
    element("span.cut", {}, label),
    element("div.stack", { style: "background:#edf1f8" }, element("span", { style: `width:${100 * share}%;background:${colour}` })),
    element("span.number", {}, text),
  ]));
}

function section(id, title, lead, ...children) {
  return element("section", { id }, element("h2", {}, title), element("p", {}, lead), children);
}

function facts(pairs) {
  return element("dl", {}, pairs.filter(pair => pair[1]).map(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]));
}
