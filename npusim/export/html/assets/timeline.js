// The timeline. It draws only what is in view, and merges slices too thin to see, so zooming stays quick on long runs.

const SLICES_ACROSS = 500, STEPS_ACROSS = 300;
const LANE_PIXELS = 34, BANDWIDTH_PIXELS = 90;

function timeline(run, openKernel) {
  const slices = [...run.activity, ...run.kernels.map(kernel => ({ ...kernel, lane: `Stream ${kernel.stream}`, kernel }))];
  const lanes = groupBy(slices.sort((a, b) => a.start - b.start), slice => slice.lane);
  const rank = lane => lane === "Host" ? "" : lane;
  const names = [...lanes.keys()].sort((a, b) => rank(a).localeCompare(rank(b), "en", { numeric: true }));
  const [unit, scale] = timeUnit(run), whole = [0, run.summary.end_to_end_us / scale || 1];
  const lanePixels = names.length * LANE_PIXELS, split = BANDWIDTH_PIXELS / (BANDWIDTH_PIXELS + lanePixels);
  const rates = (from, to) => ["l2", "dram"].map(level => {
    const steps = smoothed(run.bandwidth.time_us, run.bandwidth[`${level}_gb_s`], from, to);
    return {
      x: steps.map(([us]) => us / scale), y: steps.map(([, rate]) => rate), yaxis: "y2", mode: "lines", fill: "tozeroy",
      line: { shape: "hv", width: 1, color: causeColour(level) }, hovertemplate: `${causeName(level)} %{y:,.0f} GB/s<extra></extra>`,
    };
  });

  function draw(place, range) {
    const [from, to] = range.map(time => time * scale);
    const shown = names.flatMap(lane => merged(lanes.get(lane), from, to));
    const blocks = {
      type: "bar", orientation: "h", width: 0.74, hoverinfo: "text", customdata: shown.map((_, position) => position),
      y: shown.map(slice => names.indexOf(slice.lane)), base: shown.map(slice => slice.start / scale), x: shown.map(slice => slice.time / scale),
      marker: { color: shown.map(slice => causeColour(slice.bound) + (slice.critical === false ? "70" : "")), line: { width: 0 } },
      text: shown.map(slice => slice.time / (to - from) * place.clientWidth > 7 * slice.name.length + 12 ? literal(slice.name) : ""),
      textposition: "inside", insidetextanchor: "middle", textfont: { color: "#fff" }, hovertext: shown.map(slice => describe(run, slice)),
    };
    place.shown = shown;
    return plot(place, [blocks, ...rates(from, to)], {
      showlegend: false,
      xaxis: axis(`Time, ${unit}`, { range: [...range], anchor: "y2", minallowed: 0, maxallowed: whole[1] }),
      yaxis: axis("", { domain: [split + 0.03, 1], range: [names.length - 0.5, -0.5], tickvals: [...names.keys()], ticktext: names.map(literal), fixedrange: true, showgrid: false }),
      yaxis2: axis("L2, DRAM<br>GB/s", { domain: [0, split], rangemode: "tozero", fixedrange: true, nticks: 4 }),
    });
  }

  const place = chart(lanePixels + BANDWIDTH_PIXELS + 80, async () => {
    await draw(place, whole);
    place.on("plotly_relayout", change => {
      if (Object.keys(change).some(key => key.startsWith("xaxis"))) draw(place, change["xaxis.autorange"] ? whole : place.layout.xaxis.range);
    });
    place.on("plotly_click", ({ points: [point] }) => {
      const slice = place.shown[point.customdata];
      if (slice?.count) draw(place, [(slice.start - 8 * slice.time) / scale, (slice.start + 9 * slice.time) / scale]);
      else if (slice?.kernel) openKernel(slice.kernel);
    });
  });
  return [legend(new Set(slices.map(slice => slice.bound))), place];
}

/** The slices between two times. Thin neighbours become one, in the colour of most of their time. */
function merged(slices, from, to) {
  const visible = slices.filter(slice => slice.start < to && slice.start + slice.time > from);
  if (visible.length <= SLICES_ACROSS) return visible;
  const least = (to - from) / SLICES_ACROSS, runs = [];
  for (const slice of visible) {
    const open = runs.at(-1);
    if (open && slice.time < least && open[0].time < least && slice.start < open[0].start + least) open.push(slice);
    else runs.push([slice]);
  }
  return runs.map(members => members.length === 1 ? members[0] : {
    lane: members[0].lane, name: "", count: members.length, start: members[0].start,
    time: members.at(-1).start + members.at(-1).time - members[0].start,
    bound: byTime(addedUp(members, slice => ({ [slice.bound]: slice.time })))[0][0],
    critical: members.some(slice => slice.critical !== false),
  });
}

/** The steps of a rate between two times, as [time, rate]. Where they are dense, their mean over even spans. */
function smoothed(times, values, from, to) {
  const steps = times.map((time, position) => [time, values[position], times[position + 1] ?? time])
    .filter(([start, , end]) => start <= to && end >= from);
  if (steps.length <= STEPS_ACROSS) return steps.length ? [...steps, [steps.at(-1)[2], steps.at(-1)[1]]] : [];
  const span = (to - from) / STEPS_ACROSS, means = new Array(STEPS_ACROSS).fill(0);
  for (const [start, rate, end] of steps) {
    for (let at = Math.max(0, Math.floor((start - from) / span)); at < STEPS_ACROSS && from + at * span < end; at++) {
      means[at] += rate * (Math.min(end, from + (at + 1) * span) - Math.max(start, from + at * span)) / span;
    }
  }
  return [...means, means.at(-1)].map((mean, at) => [from + at * span, mean]);
}

function describe(run, slice) {
  if (slice.count) return `${fixed(slice.count)} tasks, ${duration(slice.time)}<br>Click to zoom in`;
  const what = slice.kernel ? `${literal(run.kinds[slice.kind].type)}, bound by ${causeName(slice.bound)}` : causeName(slice.bound);
  return `<b>${literal(slice.name)}</b><br>${what}<br>${duration(slice.time)}, from ${duration(slice.start)}`;
}
