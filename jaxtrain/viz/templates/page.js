// Users' text enters the page only through textContent, Option and Vega, never as HTML.
const page = JSON.parse(document.getElementById("data").textContent);
const add = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));
const missing = (value) => value === null || value === undefined;
const extent = (numbers) => [Math.min, Math.max].map((pick) => numbers.reduce((a, b) => pick(a, b), numbers[0]));

/** For Python's formats `d`, `.4f`, `.1%`, `.2e` and `.4g`. */
function formatter(format) {
  const [digits, kind] = [Number(format.match(/\.(\d)/)?.[1] ?? 0), format.at(-1)];
  if (kind === "e") return (number) => number.toExponential(digits);
  const places = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  const style = kind === "%" ? "percent" : "decimal";
  return new Intl.NumberFormat("en", kind === "g" ? { maximumSignificantDigits: digits } : { style, ...places }).format;
}

// The address holds the filters and the zoom, so Back, a reload and a link all bring them back.
let address = new URLSearchParams(location.hash.slice(1));

function remember(values) {
  for (const [name, value] of Object.entries(values)) value ? address.set(name, value) : address.delete(name);
  if (location.protocol !== "about:") history.replaceState(null, "", `#${address}`); // A notebook's frame has none.
}

/** The rows of the table that the filters leave, by their `row`; null while the page has no table. */
let keptRows = null;
const isKept = (entry) => !keptRows || missing(entry.row) || keptRows.has(entry.row);

async function drawChart(chart) {
  const { spec, card } = chart;
  for (const [name, index] of Object.entries(chart.tables)) {
    // Vega writes into the objects that it is given.
    spec.datasets[name] = page.tables[index].filter(isKept).map((entry) => ({ ...entry }));
  }
  const drawable = (entry) => (spec.usermeta?.needs ?? []).every((field) => !missing(entry[field]));
  card.hidden = !!keptRows && !Object.values(spec.datasets).every((entries) => entries.some(drawable));
  if (!card.hidden) await embed(chart);
}

async function embed(chart) {
  // The card keeps its height meanwhile, or the page would jump.
  chart.card.style.minHeight = `${chart.card.offsetHeight}px`;
  chart.result?.finalize();
  chart.result = await vegaEmbed(chart.card.firstChild, chart.spec, {
    renderer: "svg",
    actions: { export: true, source: false, compiled: false, editor: false },
    scaleFactor: 2,
    downloadFileName: chart.spec.title.text.toLowerCase().match(/[a-z0-9]+/g)?.join("-"),
  });
  chart.card.style.minHeight = "";
  if (chart.spec.usermeta?.picks) tellPicks(chart);
}

/** Tells the notebook which GPU and which line are picked, so that they outlast a change in its menus. */
function tellPicks({ result: { view }, spec }) {
  const tell = () => parent.postMessage({ gpu: view.signal("gpu"), name: spec.usermeta.picks.names[view.signal("view")] }, "*");
  for (const signal of ["gpu", "view"]) view.addSignalListener(signal, tell);
}

function startPicks(chart) {
  addEventListener("message", ({ source, data }) => {
    if (source !== parent) return;
    const { gpus, names } = chart.spec.usermeta.picks;
    const picks = { gpu: data.gpu < gpus ? Number(data.gpu) : -1, view: names.indexOf(data.name) };
    for (const [field, index] of Object.entries(picks)) {
      if (index >= 0) chart.spec.params.find(({ name }) => name === `picked_${field}`).value = [{ [field]: index }];
    }
    chart.drawnFor = undefined;
    redraw();
  });
}

let drawing = Promise.resolve();
let changes = 0;

/** Of several quick changes only the last is drawn. The body is marked ready once it is. */
function redraw() {
  const change = ++changes;
  document.body.dataset.ready = "";
  drawing = drawing.then(async () => {
    await new Promise((resume) => setTimeout(resume, 30));
    for (const chart of page.charts) {
      if (change !== changes) return;
      if (chart.curve) await drawCurve(chart);
      else if (chart.drawnFor !== keptRows) await drawChart(Object.assign(chart, { drawnFor: keptRows }));
    }
    if (change !== changes) return;
    document.body.dataset.ready = "true";
    if (page.series.length) showReading();
  });
}

function start() {
  for (const chart of page.charts) {
    chart.card = add(document.getElementById("charts"), "div", { className: "card" });
    add(chart.card, "div");
    if (page.series.length) chart.curve = chart.spec.usermeta?.curve;
    if (chart.spec.usermeta?.picks) startPicks(chart);
  }
  const followers = [page.series.length && startCurves(), page.tables[0].length ? startTable(page.tables[0]) : redraw];
  const followAddress = () => followers.forEach((follow) => follow && follow());
  addEventListener("hashchange", () => {
    address = new URLSearchParams(location.hash.slice(1));
    followAddress();
  });
  followAddress();
}
