// The charts against steps. They share one range of steps and one cursor, and draw from `page.series`.
const MOST_READOUT_LINES = 8;
const SNAP_PIXELS = 5;
const stepText = formatter("d");
const curveCharts = () => page.charts.filter((chart) => chart.curve && chart.result && !chart.card.hidden);
const shownRuns = () => page.series.filter(isKept);
const zoomForm = document.getElementById("zoom");
/** The steps that the user zoomed to, or null for all. */
let zoomed = null;

function shownSpan() {
  const ends = (run) => [run.steps[0], run.steps.at(-1), ...run.events.map((event) => event.step)];
  return zoomed ?? extent(shownRuns().flatMap(ends));
}

/** The indices of a run's steps from `first` to `last`. */
function between(run, first, last) {
  const firstWhere = (test) => {
    let [low, high] = [0, run.steps.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (test(run.steps[middle])) high = middle;
      else low = middle + 1;
    }
    return low;
  };
  const start = firstWhere((step) => step >= first);
  return Array.from({ length: Math.max(firstWhere((step) => step > last) - start, 0) }, (_, at) => start + at);
}

/** Each stretch's lowest and highest value and its first gap, so that no spike is lost. */
function thin(indices, values, most) {
  const stride = Math.ceil((2 * indices.length) / most);
  if (stride <= 2) return indices;
  const kept = new Set([indices[0], indices.at(-1)]);
  for (let start = 0; start < indices.length; start += stride) {
    const stretch = indices.slice(start, start + stride);
    const finite = stretch.filter((at) => !missing(values[at])).sort((a, b) => values[a] - values[b]);
    for (const at of [finite[0], finite.at(-1), stretch.find((at) => missing(values[at]))]) kept.add(at);
  }
  return [...kept].filter((at) => !missing(at)).sort((a, b) => a - b);
}

/** What a chart draws of a run: its own key, and the same figure on held-out data. */
function linesOf(run, key) {
  const lines = [[key, null], ...Object.entries(run.sources).filter(([column]) => column.endsWith(`/${key}`))];
  return lines.filter(([column]) => run.values[column]).map(([column, source]) => [run.values[column], source]);
}

async function drawCurve(chart) {
  const [runs, span, { key, points }] = [shownRuns(), shownSpan(), chart.curve];
  chart.card.hidden = !runs.some((run) => run.values[key]);
  if (chart === page.charts.find((each) => each.curve)) drawControls(runs, span);
  if (chart.card.hidden) return;
  const drawn = runs.flatMap((run) =>
    linesOf(run, key).flatMap(([values, source]) => {
      const indices = between(run, ...span).filter((at) => !source || !missing(values[at]));
      const point = (at) => ({ name: run.name, source, step: run.steps[at], value: values[at] });
      return thin(indices, values, Math.max(points / runs.length, 200)).map(point);
    }),
  );
  const events = runs.flatMap((run) => run.events).filter(({ step }) => span[0] <= step && step <= span[1]);
  chart.spec.datasets = { points: drawn, events: events.map((event) => ({ ...event })) };
  const settings = { span, names: runs.map((run) => run.name), whole: zoomForm.whole.checked };
  for (const param of chart.spec.params) param.value = settings[param.name];
  await embed(chart);
}

function drawControls(runs, span) {
  zoomForm.hidden = !runs.length;
  [zoomForm.from.value, zoomForm.to.value] = span;
  zoomForm.querySelector("button").disabled = !zoomed;
  const list = document.querySelector("#events ul");
  list.replaceChildren();
  for (const { text } of runs.flatMap((run) => run.events)) add(list, "li", { textContent: text });
  list.parentNode.hidden = !list.children.length;
}

function zoomTo(span) {
  zoomed = span && span[0] < span[1] ? span : null;
  hideCursor();
  redraw();
}

/** A chart's plotting area, in the window's pixels. The chart may have been shrunk to fit. */
const plotOf = (chart) => chart.card.querySelector("svg.marks .role-frame.root > g > .background").getBoundingClientRect();

function stepAt(chart, clientX) {
  const [plot, [first, last]] = [plotOf(chart), shownSpan()];
  return first + (last - first) * Math.min(Math.max((clientX - plot.left) / plot.width, 0), 1);
}

/** Lays an element over a chart's plotting area, from one step to another. */
function cover(chart, element, from, to) {
  const [plot, card, [first, last]] = [plotOf(chart), chart.card.getBoundingClientRect(), shownSpan()];
  const left = (step) => plot.left - card.left - 1 + (plot.width * (step - first)) / (last - first || 1);
  const box = { left: left(from), top: plot.top - card.top - 1, height: plot.height, width: left(to) - left(from) || 1 };
  for (const [side, pixels] of Object.entries(box)) element.style[side] = `${pixels}px`;
  element.hidden = false;
  return box;
}

/** The run and the step that the pointer means. Of the points close beside it, the nearest in height wins. */
function pointedAt(chart, event) {
  const [plot, [first, last]] = [plotOf(chart), shownSpan()];
  const [step, stepsPerPixel] = [stepAt(chart, event.clientX), (last - first) / plot.width || 1];
  const { view } = chart.result;
  const pixelsOff = (run, at, value) => {
    const y = missing(value) ? plot.height : (Math.max(view.scale("y")(value), 0) * plot.height) / view.height();
    const across = Math.abs(run.steps[at] - step) / stepsPerPixel;
    return across > SNAP_PIXELS ? 1e4 + across : Math.hypot(across, y + plot.top - event.clientY);
  };
  let best = { off: Infinity };
  for (const run of shownRuns()) {
    const indices = between(run, first, last);
    for (const [values, source] of linesOf(run, chart.curve.key)) {
      for (const at of indices) {
        const off = source && missing(values[at]) ? Infinity : pixelsOff(run, at, values[at]);
        if (off < best.off) best = { off, run, step: run.steps[at] };
      }
    }
  }
  return best;
}

/** The lines of a chart's readout. Another run may not have logged that very step, and then names its nearest. */
function readings(chart, pointed) {
  const [runs, format] = [shownRuns(), formatter(chart.curve.format)];
  const lines = [];
  for (const run of [pointed.run, ...runs.filter((other) => other !== pointed.run)]) {
    if (pointed.step < run.steps[0] || pointed.step > run.steps.at(-1)) continue;
    const distance = (at) => Math.abs(run.steps[at] - pointed.step);
    const after = run.steps.findIndex((step) => step >= pointed.step);
    const at = after && distance(after - 1) < distance(after) ? after - 1 : after;
    const remark = run.offset || distance(at) ? ` (its step ${stepText(run.steps[at] - run.offset)})` : "";
    for (const [values, source] of linesOf(run, chart.curve.key)) {
      if (source && missing(values[at])) continue;
      const label = [page.series.length > 1 && run.name, source && `held out, ${source}`].filter(Boolean).join(", ");
      const shown = missing(values[at]) ? "no value" : format(values[at]);
      lines.push({ value: values[at], colour: run.colour, text: `${label && `${label}: `}${shown}${remark}` });
    }
  }
  const more = lines.length - MOST_READOUT_LINES;
  return more > 0 ? [...lines.slice(0, MOST_READOUT_LINES), { text: `and ${more} more` }] : lines;
}

function showCursor(under, event) {
  const pointed = pointedAt(under, event);
  if (!pointed.run) return hideCursor();
  const near = [-SNAP_PIXELS, SNAP_PIXELS].map((pixels) => stepAt(under, event.clientX + pixels));
  const happened = shownRuns().flatMap((run) => run.events.filter(({ step }) => near[0] <= step && step <= near[1]));
  for (const chart of curveCharts()) {
    const { left, top, height } = cover(chart, chart.cursor, pointed.step, pointed.step);
    const lines = [{ text: `Step ${stepText(pointed.step)}` }, ...readings(chart, pointed)];
    if (chart === under) lines.push(...happened.slice(0, MOST_READOUT_LINES));
    chart.readout.replaceChildren();
    for (const { colour, text } of lines) {
      const line = add(chart.readout, "div", { textContent: text });
      if (colour) line.prepend(Object.assign(document.createElement("i"), { style: `background: ${colour}` }));
    }
    chart.readout.hidden = false;
    const onTheLeft = left > chart.card.offsetWidth / 2;
    chart.readout.style.left = `${onTheLeft ? left - 10 - chart.readout.offsetWidth : left + 10}px`;
    // It keeps clear of the curve. A value above the scale is a spike, beside which there is room.
    const { view } = chart.result;
    const depth = view.scale("y")(lines[1]?.value) / view.height();
    const room = depth >= 0 && depth < 0.5 ? Math.max(height - chart.readout.offsetHeight - 4, 0) : 0;
    chart.readout.style.top = `${top + room}px`;
  }
}

function hideCursor() {
  for (const element of document.querySelectorAll(".cursor, .readout, .band")) element.hidden = true;
}

function startCurves() {
  const charts = page.charts.filter((chart) => chart.curve);
  charts[0].card.before(zoomForm);
  zoomForm.onsubmit = (event) => event.preventDefault();
  zoomForm.whole.onchange = redraw;
  zoomForm.from.onchange = zoomForm.to.onchange = () => zoomTo([zoomForm.from.valueAsNumber, zoomForm.to.valueAsNumber]);
  zoomForm.querySelector("button").onclick = () => zoomTo(null);
  for (const chart of charts) {
    const { card } = chart;
    card.classList.add("curve");
    for (const className of ["band", "cursor", "readout"]) chart[className] = add(card, "div", { className, hidden: true });
    let dragFrom = null;
    const dragged = (event) => [stepAt(chart, dragFrom), stepAt(chart, event.clientX)].sort((a, b) => a - b);
    const isOnChart = (event) => document.body.dataset.ready && event.target.closest("svg.marks");
    card.onpointerdown = (event) => {
      if (event.button || !isOnChart(event)) return;
      dragFrom = event.clientX;
      card.setPointerCapture(event.pointerId);
    };
    card.onpointermove = (event) => {
      if (dragFrom !== null) cover(chart, chart.band, ...dragged(event));
      else if (isOnChart(event)) showCursor(chart, event);
      else hideCursor();
    };
    card.onpointerup = (event) => {
      const [from, to] = dragFrom !== null && Math.abs(event.clientX - dragFrom) > SNAP_PIXELS ? dragged(event) : [];
      if (from < to) zoomTo([Math.floor(from), Math.ceil(to)]);
    };
    card.onlostpointercapture = () => {
      dragFrom = null;
      chart.band.hidden = true;
    };
    card.onpointerleave = hideCursor;
    card.ondblclick = () => zoomTo(null);
  }
}
