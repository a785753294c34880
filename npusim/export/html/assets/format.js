// Figures as text, and sums over lists.

const formats = new Map();

export function fixed(value, digits = 0) {
  if (!formats.has(digits))
    formats.set(
      digits,
      new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits }),
    );
  return formats.get(digits).format(value);
}

export const percent = (share, digits = 1) => `${fixed(100 * (share || 0), digits)}%`;
export const counted = (count, noun) => `${fixed(count)} ${noun}${count === 1 ? "" : "s"}`;
export const rate = (value) =>
  value && value < 1 ? String(Number(value.toPrecision(3))) : fixed(value ?? 0, value < 10 ? 2 : value < 100 ? 1 : 0);
export const lowered = (text) => text[0].toLowerCase() + text.slice(1);

export function duration(us) {
  return us >= 1e6 ? `${fixed(us / 1e6, 3)} s` : us >= 1e3 ? `${fixed(us / 1e3, 3)} ms` : `${fixed(us, 1)} µs`;
}

/** Two ends with three figures each, which is all that a range is good for. */
export function range(lowUs, highUs) {
  const [unit, scale] = highUs >= 1e6 ? ["s", 1e6] : highUs >= 1e3 ? ["ms", 1e3] : ["µs", 1];
  return `${rate(lowUs / scale)}–${rate(highUs / scale)} ${unit}`;
}

export function size(bytes) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(bytes) / 10)));
  return `${fixed(bytes / 1024 ** power, power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function listed(names, most) {
  return names.slice(0, most).join(", ") + (names.length > most ? ` and ${fixed(names.length - most)} more` : "");
}

export function layout({ tp, pp, dp, ep }) {
  const counts = Object.entries({ tp, pp, dp }).filter(([, count]) => count > 1);
  return [...counts.map((pair) => pair.join(" ")), ...(ep ? ["ep"] : [])].join(", ") || "one chip";
}

export const sum = (items, value = (item) => item) => items.reduce((total, item) => total + value(item), 0);
export const byTime = (times) => Object.entries(times).sort((a, b) => b[1] - a[1]);
export const distinct = (items) => [...new Set(items)];

export function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const own = key(item);
    if (groups.has(own)) groups.get(own).push(item);
    else groups.set(own, [item]);
  }
  return groups;
}

export function addedUp(items, times) {
  const total = {};
  for (const item of items) for (const [name, us] of Object.entries(times(item))) total[name] = (total[name] ?? 0) + us;
  return total;
}
