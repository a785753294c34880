// The page's building blocks. Strings become text nodes, never markup.

/** `name` is a tag with its classes, such as "div.pair". */
export function element(name, properties, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(
    document.createElement(tag),
    classes.length ? { className: classes.join(" ") } : {},
    properties,
  );
  made.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return made;
}

export function heading(title, place, tags, ...verdict) {
  return element(
    "header",
    {},
    element("h1", {}, title, element("span", {}, place && ` on ${place}`)),
    element(
      "div.tags",
      {},
      tags.map((text) => element("span.tag", {}, text)),
    ),
    verdict.length > 0 && element("p", {}, verdict),
  );
}

/** Text for a shell, with a button that copies it. */
export function command(text) {
  const code = element("code.block", {}, text);
  const copy = () => {
    getSelection().selectAllChildren(code);
    navigator.clipboard?.writeText(text).catch(() => {}); // if that is refused, it stays selected
  };
  return element("span.command", {}, code, element("button", { onclick: copy }, "Copy"));
}

export const warnings = (texts) => texts.map((text) => element("div.warning", {}, text));

/** The bar at the top of the page gets a link to it, if it has a `link`. */
export function section(id, link, title, lead, ...children) {
  return element("section", { id, link, tabIndex: -1 }, element("h2", {}, title), element("p", {}, lead), children);
}

export function figures(rows) {
  return element(
    "div.figures",
    {},
    rows.map(([label, value, note]) => element("div.figure", {}, label, element("b", {}, value), note)),
  );
}

/** Cards from the command line's lines. */
export const cardsOf = (lines) => lines.map(([label, value, rest]) => [label, value, rest.replace(/^[,;:]? /, "")]);

export function facts(pairs) {
  return element(
    "dl",
    {},
    pairs.filter((pair) => pair[1]).map(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]),
  );
}

/** A list of [value, label] pairs to choose from. */
export function choice(label, options, onchange) {
  const select = element(
    "select",
    { onchange: () => onchange(select.value) },
    options.map(([value, text]) => element("option", { value }, text)),
  );
  return element("label", {}, `${label} `, select);
}

/** Nested settings, folded away under a summary. */
export function everyValue(summary, left, right) {
  const flat = (values, prefix = "") =>
    Object.entries(values ?? {}).flatMap(([key, value]) =>
      value?.constructor === Object
        ? flat(value, `${prefix}${key}.`)
        : [[prefix + key, Array.isArray(value) ? JSON.stringify(value).slice(1, -1) : String(value ?? "")]],
    );
  return element(
    "details",
    {},
    element("summary", {}, summary),
    element("div.pair", {}, facts(flat(left)), facts(flat(right))),
  );
}
