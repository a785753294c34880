// The timeline, for mouse and keyboard. The chosen kernel's details appear below it, so the page never jumps.

import { causeColour, causeName, inkOn, legend } from "./causes.js";
import { choice, element } from "./elements.js";
import { duration, fixed } from "./format.js";
import { groupOf } from "./groups.js";
import { kernelDetail, waitOf } from "./kernels.js";
import { axis, chart, literal, plot, timeUnit } from "./plots.js";
import { lanesOf, merged, rateSteps, smoothed } from "./slices.js";

const LANE_PIXELS = 34,
  RATE_PIXELS = 90,
  LETTER_PIXELS = 6.5,
  MARGIN_PIXELS = 110;
export const TIMELINE_HELP =
  "Drag to zoom, double-click for the whole view, and click a kernel for its details. With the keyboard, ← and → choose a kernel, + and − zoom, 0 shows the whole, and Enter finds it in the table.";

export function timeline(run, openKernel) {
  const holder = element("div");
  const show = (value) => {
    for (const old of holder.querySelectorAll(".js-plotly-plot")) Plotly.purge(old);
    holder.replaceChildren(...view(run, value === "all" ? run.ranks : [run.ranks[value]], openKernel));
  };
  show("all");
  const options = [
    ["all", "all ranks"],
    ...run.ranks.map(({ rank }, at) => [at, `rank ${rank}, with its host and rates`]),
  ];
  return [run.ranks.length > 1 && element("div.tools", {}, choice("Show", options, show)), holder];
}

function view(run, ranks, openKernel) {
  const lanes = lanesOf(run, ranks),
    slices = [...lanes.values()].flat(),
    whole = [0, run.played_us || 1];
  const kernels = run.kernels
    .filter((kernel) => ranks.some(({ rank }) => rank === kernel.rank))
    .sort((a, b) => a.start - b.start);
  const rates = ranks.length > 1 ? [] : ["l2", "dram"].map((level) => [level, rateSteps(kernels, level)]);
  const panel = element("div.chosen", { ariaLive: "polite" }),
    state = { span: whole, chosen: null, clicks: 0 };

  function draw(span = state.span) {
    const width = Math.min(whole[1], Math.max(0.1, span[1] - span[0])),
      from = Math.max(0, Math.min(span[0], whole[1] - width));
    state.span = [from, from + width];
    place.shown = [...lanes.values()].flatMap((own) => merged(own, ...state.span));
    return plot(place, ...picture(run, place, [...lanes.keys()], rates, state), {
      doubleClick: false,
      modeBarButtons: [["zoom2d", "pan2d", "toImage"]],
    });
  }

  function choose(kernel) {
    state.chosen = kernel;
    panel.replaceChildren(
      element(
        "div",
        {},
        element(
          "div.tools",
          {},
          element("h4", {}, kernel.name),
          `${duration(kernel.time)}, from ${duration(kernel.start)}`,
          element("button", { onclick: () => openKernel(kernel) }, "Find it in the table"),
        ),
        kernelDetail(run, groupOf(run, [kernel], "nothing")),
      ),
    );
    const [from, to] = state.span;
    return draw(kernel.start < to && kernel.start + kernel.time > from ? state.span : around(1));
  }

  /** The span in view, scaled about the chosen kernel. */
  function around(factor) {
    const [from, to] = state.span,
      middle = state.chosen ? state.chosen.start + state.chosen.time / 2 : (from + to) / 2;
    return [middle - (factor * (to - from)) / 2, middle + (factor * (to - from)) / 2];
  }

  /** From the chosen kernel if that is in view, and otherwise to the first that is. */
  const step = (by) => () => {
    const isInView = (kernel) => kernel.start + kernel.time > state.span[0] && kernel.start < state.span[1];
    const next = kernels.findIndex((kernel) => kernel.start + kernel.time > state.span[0]);
    const at = state.chosen && isInView(state.chosen) ? kernels.indexOf(state.chosen) + by : next;
    return (
      kernels.length && choose(kernels.at(at < 0 && next < 0 ? -1 : Math.max(0, Math.min(kernels.length - 1, at))))
    );
  };
  const zoom = (factor) => () => draw(around(factor));
  const keys = {
    ArrowRight: step(1),
    ArrowLeft: step(-1),
    "+": zoom(0.5),
    "=": zoom(0.5),
    "-": zoom(2),
    0: () => draw(whole),
    Enter: () => (state.chosen ? openKernel(state.chosen) : step(1)()),
  };
  const place = chart(lanes.size * LANE_PIXELS + (rates.length ? RATE_PIXELS : 0) + 80, async () => {
    await draw();
    place.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) draw(place.layout.xaxis.range.map((time) => time * timeUnit(run)[1]));
    });
    place.on("plotly_click", ({ points: [point] }) => {
      const slice = state.clicks < 2 && place.shown[point.customdata];
      if (slice?.count) draw([slice.start - 8 * slice.time, slice.start + 9 * slice.time]);
      else if (slice?.kernel) choose(slice.kernel);
    });
  });
  Object.assign(place, { tabIndex: 0, role: "application", ariaLabel: `Timeline. ${TIMELINE_HELP}` });
  // Plotly hides double-clicks from the page, and loses count of them itself when the first click redraws it.
  const countClicks = ({ detail }) => {
    state.clicks = detail;
    if (detail === 2) addEventListener("mouseup", () => setTimeout(draw, 0, whole), { once: true, capture: true });
  };
  place.addEventListener("mousedown", countClicks, { capture: true });
  place.onkeydown = (event) => {
    if (event.target !== place || event.ctrlKey || event.metaKey || event.altKey || !keys[event.key]) return;
    event.preventDefault();
    keys[event.key]();
  };
  return [legend(slices.filter((slice) => !slice.idle).map((slice) => slice.bound)), place, panel];
}

function picture(run, place, names, rates, { span: [from, to], chosen }) {
  const { shown } = place,
    [unit, scale] = timeUnit(run);
  const split = rates.length ? RATE_PIXELS / (RATE_PIXELS + names.length * LANE_PIXELS) : 0;
  const letters = (slice) =>
    (((Math.min(to, slice.start + slice.time) - Math.max(from, slice.start)) / (to - from)) *
      (place.clientWidth - MARGIN_PIXELS)) /
      LETTER_PIXELS -
    1;
  const fill = (slice) => (slice.idle ? "#f1f3f8" : causeColour(slice.bound) + (slice.pale ? "70" : ""));
  const blocks = {
    type: "bar",
    orientation: "h",
    width: 0.74,
    hoverinfo: "text",
    customdata: [...shown.keys()],
    y: shown.map((slice) => names.indexOf(slice.lane)),
    base: shown.map((slice) => slice.start / scale),
    x: shown.map((slice) => slice.time / scale),
    marker: {
      color: shown.map(fill),
      line: { color: "#141c2b", width: shown.map((slice) => (!slice.idle && slice.kernel === chosen ? 2 : 0)) },
    },
    text: shown.map((slice) => literal(fitted(slice, Math.floor(letters(slice))))),
    textposition: "inside",
    insidetextanchor: "middle",
    textangle: 0,
    textfont: { color: shown.map((slice) => (slice.idle || slice.pale ? "#000" : inkOn(fill(slice)))) },
    hovertext: shown.map((slice) => describe(run, slice)),
  };
  const lines = rates.map(([level, all]) => {
    const steps = smoothed(all, from, to);
    return {
      x: steps.map(([us]) => us / scale),
      y: steps.map(([, rate]) => rate),
      yaxis: "y2",
      mode: "lines",
      fill: "tozeroy",
      name: causeName(level),
      line: { shape: "hv", width: 1, color: causeColour(level) },
      hovertemplate: `${causeName(level)} %{y:,.0f} GB/s<extra></extra>`,
    };
  });
  return [
    [blocks, ...lines],
    {
      showlegend: false,
      dragmode: place.layout?.dragmode,
      xaxis: axis(`Time, ${unit}`, { range: [from / scale, to / scale], anchor: rates.length ? "y2" : "y" }),
      yaxis: axis("", {
        domain: [split && split + 0.03, 1],
        range: [names.length - 0.5, -0.5],
        tickvals: [...names.keys()],
        ticktext: names.map(literal),
        fixedrange: true,
        showgrid: false,
      }),
      yaxis2: axis("L2, DRAM<br>GB/s", {
        domain: [0, split || 1],
        rangemode: "tozero",
        fixedrange: true,
        nticks: 4,
        visible: split > 0,
      }),
    },
  ];
}

/** A name that is too long loses its op first, and then its start, since layers differ at the end. */
function fitted({ name, idle }, letters) {
  if (idle) return name.length <= letters ? name : letters < 5 ? "" : `${name.slice(0, letters - 1)}…`;
  const layer = name.replace(/(?<=.)\/\w+$/, ""),
    last = layer.replace(/^.*[./](?=[a-z])/i, "");
  return (
    [name, layer, last].find((text) => text.length <= letters) ?? (letters < 5 ? "" : `…${last.slice(1 - letters)}`)
  );
}

/** Plotly breaks no lines, and cuts a tooltip off at the chart's edge. */
const wrapped = (text) => (text.slice(0, 200).match(/\S.{0,51}(?=\s|$)|\S{52}/gs) ?? []).map(literal).join("<br>");

function describe(run, { kernel, idle, count, name, bound, time, start }) {
  if (count) return `${fixed(count)} tasks, ${duration(time)}<br>Click to zoom in`;
  if (idle) return `<b>${wrapped(`A gap before ${kernel.name}`)}</b><br>${wrapped(waitOf(kernel))}`;
  const what = kernel
    ? `${literal(run.kinds[kernel.kind].type)}, bound by ${causeName(bound)}<br>${wrapped(waitOf(kernel))}`
    : causeName(bound);
  return `<b>${wrapped(name)}</b><br>${duration(time)}, from ${duration(start)}<br>${what}`;
}
