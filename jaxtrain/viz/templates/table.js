// The table of runs, its filters, and the headline that follows them.
const MOST_TABLE_ROWS = 2000;
// A setting comes as text, in which 1e-05 is less than 0.001.
const compare = (a, b) =>
  Number.isNaN(a - b) ? String(a).localeCompare(b, "en", { numeric: true }) : a - b;

/** All that the page shows of a run, in the table or in a chart, and as the file spells it. */
function searchedText(row, columns, text) {
  const cells = columns.flatMap((column) => {
    const [key, title] = column;
    if (missing(row[key])) return [];
    const shown = text(row, column);
    return [shown, shown.replaceAll(",", ""), row[key], `${title}${row[key]}`, `${title}=${row[key]}`];
  });
  return [...cells, row.label, row.layout, row.model, row.scale, row.status].join(" ").toLowerCase();
}

/** tp1 must not find tp16. */
const holds = (text, word) =>
  /^[a-z]+[-=]?\d+$/.test(word) ? new RegExp(`${word}(?!\\d)`).test(text) : text.includes(word);

/** Returns a function that follows the address. */
function startTable(rows) {
  const { columns, filters, tallies } = page;
  const bar = document.getElementById("filters");
  const [search, clear] = [bar.querySelector("input"), bar.querySelector("button")];
  const menus = filters.map(([key, title]) => {
    const label = bar.insertBefore(document.createElement("label"), search.parentNode);
    label.textContent = title;
    const menu = add(label, "select", { name: key, autocomplete: "off" });
    const values = [...new Set(rows.map((row) => row[key]))];
    // Runs come in the order of the numbers in their names.
    if (key !== "name") values.sort((a, b) => missing(a) - missing(b) || compare(a, b));
    menu.append(new Option("all", ""), ...values.map((value) => new Option(value ?? "(not set)")));
    return { menu, accepts: (row) => !menu.selectedIndex || row[key] === values[menu.selectedIndex - 1] };
  });
  const controls = [...menus.map(({ menu }) => menu), search];
  const formats = new Map(columns.map(([key, , format]) => [key, format ? formatter(format) : String]));
  const text = (row, [key]) => (missing(row[key]) ? "" : formats.get(key)(row[key]));
  const words = new Map(rows.map((row) => [row, searchedText(row, columns, text)]));
  let shown = rows;
  let order = { key: ["rank", "speed"].find((key) => formats.has(key)) ?? "row" };
  order.sign = order.key === "speed" ? -1 : 1;

  function drawTable() {
    const { key, sign } = order;
    const sorted = [...shown].sort((a, b) => missing(a[key]) - missing(b[key]) || sign * compare(a[key], b[key]));
    document.querySelectorAll("#runs th").forEach((cell, index) => {
      cell.ariaSort = columns[index][0] !== key ? null : sign > 0 ? "ascending" : "descending";
    });
    const body = document.createElement("tbody");
    for (const row of sorted.slice(0, MOST_TABLE_ROWS)) {
      const line = add(body, "tr", { className: row.speed === null && !row.rank ? "unfinished" : "" });
      for (const column of columns) {
        const className = column[2] ? "number" : column[0] === "reason" ? "reason" : "";
        add(line, "td", { textContent: text(row, column), className });
      }
    }
    document.querySelector("#runs tbody").replaceWith(body);
    const cut = shown.length > MOST_TABLE_ROWS ? `; the table lists ${MOST_TABLE_ROWS}` : "";
    bar.querySelector("output").textContent = `${shown.length} of ${rows.length} runs${cut}`;
  }

  function drawHeadline() {
    const figures = new Map([["Runs", formatter("d")(shown.length)]]);
    for (const [label, key, value, format, least] of tallies) {
      const counted = shown.filter((row) => !missing(value) || row.status !== "diverged");
      const values = counted.map((row) => row[key]).filter((each) => !missing(each));
      const figure = missing(value) ? extent(values)[least ? 0 : 1] : values.filter((each) => each === value).length;
      figures.set(label, missing(figure) ? "–" : formatter(format)(figure));
    }
    for (const label of tallies.length ? document.querySelectorAll("#figures dt") : []) {
      label.nextSibling.textContent = figures.get(label.textContent) ?? label.nextSibling.textContent;
    }
  }

  function filter() {
    const wanted = search.value.toLowerCase().split(/\s+/);
    shown = rows.filter((row) => menus.every(({ accepts }) => accepts(row)));
    shown = shown.filter((row) => wanted.every((word) => holds(words.get(row), word)));
    keptRows = new Set(shown.map((row) => row.row));
    for (const control of controls) control.className = control.value ? "active" : "";
    clear.disabled = !controls.some((control) => control.value);
    document.getElementById("nothing").hidden = shown.length > 0;
    for (const id of ["charts", "runs"]) document.getElementById(id).hidden = !shown.length;
    drawHeadline();
    drawTable();
    redraw();
  }

  function followAddress() {
    for (const control of controls) control.value = address.get(control.name) ?? "";
    for (const { menu } of menus) menu.selectedIndex = Math.max(menu.selectedIndex, 0);
    filter();
  }

  bar.oninput = () => {
    remember(Object.fromEntries(controls.map((control) => [control.name, control.value])));
    filter();
  };
  clear.onclick = () => {
    for (const control of controls) control.value = "";
    bar.oninput();
  };
  for (const [key, title, format] of columns) {
    const cell = add(document.querySelector("#runs thead tr"), "th", { className: format ? "number" : "" });
    add(cell, "button", { textContent: title }).onclick = () => {
      order = { key, sign: order.key === key ? -order.sign : format && !/rank|loss/.test(key) ? -1 : 1 };
      drawTable();
    };
  }
  return followAddress;
}
