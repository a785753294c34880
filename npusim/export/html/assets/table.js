// A table that sorts, filters and saves as CSV. It draws one page at a time, so its length does not matter.
// A column has a `title` and a `value(row)`, and may have `show(value, row)`, a `style` and a `help` text.

function table(columns, rows, { sortBy = -1, pageSize = 15, detail = null, file = "table.csv", tools = [] } = {}) {
  const state = { rows, sortBy, descending: true, page: 0, filter: "", matching: [] };
  const body = element("tbody");
  const count = element("span.count");
  const turn = step => () => { state.page += step; draw(); };
  const previous = element("button", { onclick: turn(-1), ariaLabel: "Previous page" }, "‹");
  const next = element("button", { onclick: turn(1), ariaLabel: "Next page" }, "›");
  const search = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
  const save = element("button.save", { onclick: () => download(file, csv(columns, state.matching)) }, "Save as CSV");
  const heads = columns.map((column, position) => element(
    column.style === "number" ? "th.number" : "th",
    { title: column.help ?? "", tabIndex: 0, onclick: () => sort(position), onkeydown: event => event.key === "Enter" && sort(position) },
    column.title,
  ));
  search.oninput = () => { state.filter = search.value.trim().toLowerCase(); select(); };

  function sort(position) {
    state.descending = state.sortBy === position ? !state.descending : columns[position].style === "number";
    state.sortBy = position;
    select();
  }

  function select() {
    const text = row => `${columns.map(column => column.style === "number" ? "" : column.value(row)).join(" ")} ${row.keywords ?? ""}`;
    state.matching = state.rows.filter(row => !state.filter || text(row).toLowerCase().includes(state.filter));
    if (state.sortBy >= 0) {
      const { value, style } = columns[state.sortBy];
      const alphabet = new Intl.Collator("en", { numeric: true });
      const order = style === "number" ? (a, b) => (a ?? -1) - (b ?? -1) : alphabet.compare;
      state.matching.sort((a, b) => (state.descending ? -1 : 1) * order(value(a), value(b)));
    }
    heads.forEach((head, position) => { head.ariaSort = position !== state.sortBy ? null : state.descending ? "descending" : "ascending"; });
    state.page = 0;
    draw();
  }

  function draw() {
    const first = state.page * pageSize, shown = state.matching.slice(first, first + pageSize);
    body.replaceChildren(...shown.map(line));
    count.textContent = shown.length ? `${fixed(first + 1)}–${fixed(first + shown.length)} of ${fixed(state.matching.length)}` : "No rows";
    previous.disabled = !first;
    next.disabled = first + pageSize >= state.matching.length;
  }

  function line(row) {
    const cells = columns.map(({ value, show = String, style }) => {
      const own = value(row);
      return element(style ? `td.${style}` : "td", style === "cut" ? { title: own ?? "" } : {}, own === null ? "" : show(own, row));
    });
    const made = element(detail ? "tr.opens" : "tr", {}, cells);
    made.onclick = detail && (() => {
      if (made.nextSibling?.className === "detail") made.nextSibling.remove();
      else made.after(element("tr.detail", {}, element("td", { colSpan: columns.length }, detail(row))));
    });
    return made;
  }

  select();
  return Object.assign(
    element("div", {},
      element("div.tools", {}, search, tools, count, previous, next, save),
      element("div.scroll", {}, element("table", {}, element("thead", {}, element("tr", {}, heads)), body))),
    {
      setRows(others) { state.rows = others; select(); },
      open(row) {
        search.value = state.filter = "";
        select();
        const position = state.matching.indexOf(row);
        turn(Math.floor(position / pageSize))();
        body.children[position % pageSize].click();
        body.children[position % pageSize].scrollIntoView({ block: "center" });
      },
    },
  );
}

/** Text that a spreadsheet would run as a formula gets a leading apostrophe. */
function csv(columns, rows) {
  const cell = value => typeof value === "string" ? `"${value.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"` : value ?? "";
  const records = [columns.map(column => column.title), ...rows.map(row => columns.map(column => column.value(row)))];
  return records.map(record => `${record.map(cell).join(",")}\r\n`).join("");
}

function download(file, text) {
  const link = element("a", { download: file, href: URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" })) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}
