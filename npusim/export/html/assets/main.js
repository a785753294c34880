// The choice of what the page shows. In a suite, #run-3 is its fourth run, and #run-3/kernels a section of that.

import { capacityPage } from "./capacity.js";
import { report } from "./data.js";
import { diffPage } from "./diff.js";
import { element } from "./elements.js";
import { resizeCharts } from "./plots.js";
import { runPage } from "./run.js";
import { servePage } from "./serve.js";
import { suitePage } from "./suite.js";
import { trainPage } from "./train.js";

const PAGES = {
  run: ({ runs }) => runPage(runs[0]),
  suite: suitePage,
  serve: servePage,
  capacity: capacityPage,
  train: trainPage,
  diff: diffPage,
};
const main = document.getElementById("page");
/** Each view that has been shown, as it was left: with its filters, its place and its focus. */
const views = new Map();
let current = null;
/** The browser may scroll for a new address before it says that the address has changed. */
let scrolled = 0;

function show() {
  const [, prefix = "", number, id] = location.hash.match(/^#?(run-(\d+)\/?)?(.*)$/);
  const run = report.kind === "suite" && prefix && !report.runs[number]?.error ? report.runs[number] : undefined;
  if (!views.has(run)) views.set(run, { parts: (run ? runPage(run) : PAGES[report.kind](report)).flat(2), top: 0 });
  const view = views.get(run);
  if (view !== current) {
    if (current) Object.assign(current, { top: scrolled, focused: document.activeElement });
    current = view;
    main.replaceChildren(...view.parts);
    document.getElementById("links").replaceChildren(...links(run ? `run-${number}/` : ""));
    document.title = `${run ? `${run.name} · ` : ""}${report.title} · npusim`;
    resizeCharts();
    scrollTo(0, view.top);
    if (main.contains(view.focused)) view.focused.focus({ preventScroll: true });
    if (view.focused) return;
  }
  const wanted = [...main.querySelectorAll("section")].find((section) => section.id === id);
  wanted?.scrollIntoView();
  wanted?.focus({ preventScroll: true });
}

function links(prefix) {
  const again = ({ target }) => {
    if (target.hash === location.hash) show(); // the address does not change, so nothing else would scroll
  };
  const link = (hash, text) => element("a", { href: `#${hash}`, onclick: again }, text);
  const sections = [...main.querySelectorAll("section")].filter((section) => section.link);
  return [
    ...(prefix ? [link("suite", "← All workloads")] : []),
    ...sections.map((section) => link(prefix + section.id, section.link)),
  ];
}

history.scrollRestoration = "manual";
addEventListener("hashchange", show);
addEventListener("popstate", ({ state }) => state && scrollTo(0, state.top));
addEventListener("scroll", () => {
  scrolled = scrollY;
});
addEventListener("resize", resizeCharts);
show();
