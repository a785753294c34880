// A table that sorts, filters and saves as CSV. It draws one page at a time, so its length does not matter.
//
// A column has a `title` that holds its unit, and a `value(row)` in that unit. With `digits` it is one of numbers.
// What is shown, sorted, searched and saved all comes from that value; `show(text, row)` may only decorate it.
// Empty cells sort last, unless `blank(row)` gives a value to sort them by.

import { saveCsv } from "./csv.js";
import { element } from "./elements.js";
import { fixed } from "./format.js";

const alphabet = new Intl.Collator("en", { numeric: true });
const isNumeric = (column) => column.digits !== undefined;

export const numbers = (title, digits, value, more) => ({ title, digits, value, ...more });

function shown(column, row) {
  const value = column.value(row) ?? null;
  return value === null ? "" : isNumeric(column) ? fixed(value, column.digits) : String(value);
}

/** A number is also found without its commas. */
function spellings(column, row) {
  const text = shown(column, row);
  return isNumeric(column) ? [text, text.replaceAll(",", "")] : [text];
}

/** Tests text for what the user typed, in any letter case. A `*` stands for any text. */
function matcher(typed) {
  const parts = typed.trim().toLowerCase().split("*");
  return (text) => {
    const lower = text.toLowerCase();
    let at = 0;
    return parts.every((part) => {
      at = lower.indexOf(part, at);
      if (at < 0) return false;
      at += part.length;
      return true;
    });
  };
}

/**
 * `rows` is a list, or a function from a filter to the rows that pass it. A filter has `text(string)` and
 * `row(row)`, and is null while the box is empty. `total(rows)` gives the cells of a last line, by column title.
 */
export function table(file, columns, rows, { sortBy, pageSize = 15, detail, total, tools = [] } = {}) {
  const state = { sorted: columns.find((column) => column.title === sortBy), descending: true, page: 0, matching: [] };
  const body = element("tbody"),
    foot = element("tfoot"),
    count = element("span.count", { ariaLive: "polite" });
  const previous = element("button", { onclick: () => turn(state.page - 1), ariaLabel: "Previous page" }, "‹");
  const next = element("button", { onclick: () => turn(state.page + 1), ariaLabel: "Next page" }, "›");
  const search = element("input", {
    type: "search",
    placeholder: "Filter; * stands for any text",
    ariaLabel: "Filter",
    oninput: select,
  });
  const heads = columns.map((column) =>
    element(
      isNumeric(column) ? "th.number" : "th",
      { title: column.help ?? "", scope: "col" },
      element("button.plain", { onclick: () => sort(column) }, column.title),
    ),
  );

  function save() {
    const cell = (column, row) =>
      isNumeric(column) ? { number: shown(column, row).replaceAll(",", "") } : shown(column, row);
    saveCsv(file, [
      columns.map((column) => column.title),
      ...state.matching.map((row) => columns.map((column) => cell(column, row))),
    ]);
  }

  function sort(column) {
    state.descending = state.sorted === column ? !state.descending : isNumeric(column);
    state.sorted = column;
    select();
  }

  function select() {
    const text = matcher(search.value),
      { sorted, descending } = state;
    const filter = search.value.trim()
      ? { text, row: (row) => columns.some((column) => spellings(column, row).some(text)) }
      : null;
    state.matching = Array.isArray(rows) ? rows.filter((row) => !filter || filter.row(row)) : rows(filter);
    if (sorted) {
      const order = isNumeric(sorted) ? (a, b) => (a === b ? 0 : a - b) : alphabet.compare;
      const keyed = state.matching.map((row) => [sorted.value(row) ?? sorted.blank?.(row) ?? null, row]);
      keyed.sort(([a], [b]) =>
        a === null || b === null ? (a === null) - (b === null) : (descending ? -1 : 1) * order(a, b),
      );
      state.matching = keyed.map(([, row]) => row);
    }
    for (const [at, head] of heads.entries())
      head.ariaSort = columns[at] !== sorted ? null : descending ? "descending" : "ascending";
    const totals = state.matching.length ? total?.(state.matching) : null;
    foot.replaceChildren(
      ...(totals
        ? [
            element(
              "tr",
              {},
              columns.map((column) => cellOf(column, shown({ ...column, value: () => totals[column.title] }))),
            ),
          ]
        : []),
    );
    turn(0);
  }

  function turn(page) {
    const first = page * pageSize,
      lines = state.matching.slice(first, first + pageSize);
    if (page < 0 || (page && !lines.length)) return;
    state.page = page;
    body.replaceChildren(...lines.map(line));
    count.textContent = lines.length
      ? `${fixed(first + 1)}–${fixed(first + lines.length)} of ${fixed(state.matching.length)}`
      : "No rows";
    previous.ariaDisabled = String(!first); // a disabled button would lose the focus
    next.ariaDisabled = String(first + pageSize >= state.matching.length);
  }

  function line(row) {
    const cells = columns.map((column) => {
      const text = shown(column, row);
      return cellOf(column, text && column.show ? column.show(text, row) : text, text);
    });
    if (!detail) return element("tr", {}, cells);
    const opener = element("button.plain.cut", { ariaExpanded: "false" }, [...cells[0].childNodes]);
    const made = element("tr.opens", {}, cells);
    cells[0].append(opener);
    made.onclick = () => {
      opener.ariaExpanded = String(opener.ariaExpanded !== "true");
      if (opener.ariaExpanded === "false") made.nextSibling.remove();
      else
        made.after(
          element("tr.detail", {}, element("td", { colSpan: columns.length }, element("div", {}, detail(row)))),
        );
    };
    return made;
  }

  /** Shows the rows that a text matches, and opens the first of them that `wanted` accepts. */
  function open(text, wanted) {
    history.replaceState({ top: scrollY }, ""); // so that Back returns to where the click was
    history.pushState(null, "");
    search.value = text;
    select();
    const position = state.matching.findIndex(wanted);
    turn(Math.floor(position / pageSize));
    const made = body.children[position % pageSize];
    made.click();
    made.querySelector("button").focus({ preventScroll: true });
    made.scrollIntoView({ block: "center" });
  }

  select();
  const made = element(
    "div.table",
    {},
    element(
      "div.tools",
      {},
      search,
      tools,
      count,
      previous,
      next,
      element("button.save", { onclick: save }, "Save as CSV"),
    ),
    element("div.scroll", {}, element("table", {}, element("thead", {}, element("tr", {}, heads)), body, foot)),
  );
  return Object.assign(made, { refresh: select, open });
}

function cellOf(column, content, text = "") {
  return element(
    isNumeric(column) ? "td.number" : column.cut ? "td.cut" : "td",
    column.cut ? { title: text } : {},
    content,
  );
}
