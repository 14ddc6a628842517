// The charts against steps. They share one range of steps and one cursor, and draw from `page.series`.
const MOST_READOUT_LINES = 16;
const SNAP_PIXELS = 5;
const stepText = formatter("d");
const curveCharts = () => page.charts.filter((chart) => chart.curve && chart.result && !chart.card.hidden);
const hiddenRuns = () => (address.get("hide") ?? "").split(".").filter(Boolean).map(Number);
const shownRuns = () => page.series.filter((run) => isKept(run) && !hiddenRuns().includes(run.row));
const zoomForm = document.getElementById("zoom");
/** The steps that the user zoomed to, or null for all. */
let zoomed = null;
/** The chart, run and step that the keyboard is on, or null. */
let reading = null;
/** The fields of the zoom that hold a number which is not applied yet. Nothing may overwrite them. */
const typedInto = new Set();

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
  const [runs, span, { key, points, sparse }] = [shownRuns(), shownSpan(), chart.curve];
  chart.card.hidden = !runs.some((run) => linesOf(run, key).length);
  if (chart === page.charts.find((each) => each.curve)) drawControls(runs, span);
  if (chart.card.hidden) return;
  const drawn = runs.flatMap((run) =>
    linesOf(run, key).flatMap(([values, source]) => {
      const indices = between(run, ...span).filter((at) => !(source || sparse) || !missing(values[at]));
      const point = (at) => ({ name: run.name, diverged: run.diverged, source, step: run.steps[at], value: values[at] });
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
  zoomForm.hidden = !page.series.some(isKept);
  [zoomForm.from, zoomForm.to].forEach((field, end) => {
    if (!typedInto.has(field) && field.valueAsNumber !== span[end]) field.value = span[end] ?? "";
  });
  for (const run of page.series.filter(({ box }) => box)) {
    run.box.checked = !hiddenRuns().includes(run.row);
    run.box.parentNode.hidden = !isKept(run);
  }
  zoomForm.querySelector("button").disabled = !zoomed;
  const list = document.querySelector("#events ul");
  list.replaceChildren();
  for (const { text } of runs.flatMap((run) => run.events)) add(list, "li", { textContent: text });
  list.parentNode.hidden = !list.children.length;
}

function zoomTo(span) {
  zoomed = span && span[0] < span[1] ? span : null;
  typedInto.clear();
  zoomForm.to.setCustomValidity("");
  remember({ steps: zoomed?.join("-") });
  hideCursor();
  redraw();
}

/** One end may pass the other while the user is yet to type that. */
function zoomAsTyped() {
  const span = [zoomForm.from.valueAsNumber, zoomForm.to.valueAsNumber].map((step) => Math.max(Math.round(step), 0));
  if (span[0] < span[1]) zoomTo(span);
  else zoomForm.to.setCustomValidity("The last step must come after the first.");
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
        const off = (source || chart.curve.sparse) && missing(values[at]) ? Infinity : pixelsOff(run, at, values[at]);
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
    const { key, sparse, beside } = chart.curve;
    const present = linesOf(run, key).filter(([values, source]) => !((source || sparse) && missing(values[at])));
    const figures = present.map(([values, source]) => {
      const shown = missing(values[at]) ? "no value" : format(values[at]);
      return source ? `${[beside, source].filter(Boolean).join(", ")}: ${shown}` : shown;
    });
    const text = `${page.series.length > 1 ? `${run.name}: ` : ""}${figures.join(" · ")}${remark}`;
    if (present.length) lines.push({ value: present[0][0][at], colour: run.colour, text });
  }
  const more = lines.length - MOST_READOUT_LINES;
  return more > 0 ? [...lines.slice(0, MOST_READOUT_LINES), { text: `and ${more} more` }] : lines;
}

function showCursor(under, pointed) {
  if (!pointed.run) return hideCursor();
  const [first, last] = shownSpan();
  const near = [-1, 1].map((side) => pointed.step + (side * SNAP_PIXELS * (last - first)) / plotOf(under).width);
  const happened = shownRuns().flatMap((run) => run.events.filter(({ step, length }) => near[0] <= step + length && step <= near[1]));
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
    chart.readout.ariaLive = chart === reading?.chart ? "polite" : null;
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

/** The steps at which a chart has a point of a run, within the zoom. */
function readableSteps(chart, run) {
  const lines = linesOf(run, chart.curve.key);
  const isLogged = (at) => lines.some(([values]) => !chart.curve.sparse || !missing(values[at]));
  return between(run, ...shownSpan()).filter(isLogged).map((at) => run.steps[at]);
}

/** Puts the keyboard's cursor on the nearest point, and then so many runs and points on. */
function showReading(runsOn = 0, pointsOn = 0) {
  if (!reading || reading.isIdle || !document.body.dataset.ready) return;
  const runs = shownRuns().filter((run) => readableSteps(reading.chart, run).length);
  if (!runs.length) return hideCursor();
  reading.run = runs.at((Math.max(runs.indexOf(reading.run), 0) + runsOn) % runs.length);
  const steps = readableSteps(reading.chart, reading.run);
  const distance = (at) => Math.abs(steps[at] - reading.step);
  const nearest = steps.reduce((best, _, at) => (distance(at) < distance(best) ? at : best), 0);
  reading.step = steps[Math.min(Math.max(nearest + pointsOn, 0), steps.length - 1)];
  showCursor(reading.chart, reading);
}

function zoomAround(step, factor) {
  const [first, last] = shownSpan();
  const [start, end] = extent(shownRuns().flatMap((run) => [run.steps[0], run.steps.at(-1)]));
  const reach = Math.ceil(((last - first) * factor) / 2);
  zoomTo(2 * reach >= end - start ? null : [Math.max(step - reach, start), Math.min(step + reach, end)]);
}

function onKey(event) {
  if (event.target !== reading?.chart.card || event.ctrlKey || event.metaKey || event.altKey) return;
  reading.isIdle = false;
  const stride = event.shiftKey ? 10 : 1;
  const moves = { ArrowLeft: -stride, ArrowRight: stride, PageUp: -100, PageDown: 100, Home: -1e9, End: 1e9 };
  if (event.key in moves) showReading(0, moves[event.key]);
  else if (event.key === "ArrowUp" || event.key === "ArrowDown") showReading(event.key === "ArrowUp" ? -1 : 1);
  else if ("+=-".includes(event.key)) zoomAround(reading.step, event.key === "-" ? 2 : 0.5);
  else if (event.key === "Escape") zoomTo(null);
  else return;
  event.preventDefault();
}

function startRunBoxes(list) {
  for (const run of page.series) {
    const label = add(list, "label");
    run.box = add(label, "input", { type: "checkbox", style: `accent-color: ${run.colour}` });
    label.append(` ${run.name}`);
  }
  list.onchange = () => {
    remember({ hide: page.series.filter(({ box }) => !box.checked).map(({ row }) => row).join(".") });
    hideCursor();
    redraw();
  };
}

/** Returns a function that follows the address. */
function startCurves() {
  const charts = page.charts.filter((chart) => chart.curve);
  charts[0].card.before(zoomForm);
  if (page.series.length > 1) startRunBoxes(document.getElementById("shown"));
  zoomForm.onsubmit = (event) => event.preventDefault();
  zoomForm.whole.onchange = () => {
    remember({ spikes: zoomForm.whole.checked && "whole" });
    redraw();
  };
  for (const field of [zoomForm.from, zoomForm.to]) {
    field.oninput = () => typedInto.add(field);
    field.onchange = zoomAsTyped;
  }
  zoomForm.querySelector("button").onclick = () => zoomTo(null);
  for (const chart of charts) {
    const { card } = chart;
    card.classList.add("curve");
    for (const className of ["band", "cursor", "readout"]) chart[className] = add(card, "div", { className, hidden: true });
    Object.assign(card, { tabIndex: 0, role: "group", ariaLabel: chart.spec.title.text, onkeydown: onKey });
    card.onfocus = () => {
      reading = { step: 0, ...reading, chart, isIdle: !card.matches(":focus-visible") };
      showReading();
    };
    card.onblur = () => {
      reading.isIdle = true;
      hideCursor();
    };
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
      else if (isOnChart(event)) showCursor(chart, pointedAt(chart, event));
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
  return () => {
    const span = (address.get("steps") ?? "").split("-").map(Number);
    zoomed = span[0] < span[1] && Number.isFinite(span[1]) ? span.slice(0, 2) : null;
    zoomForm.whole.checked = address.has("spikes");
  };
}
