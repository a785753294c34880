// Saving a table. A cell is text, or a { number }.

import { element } from "./elements.js";

/** Text that a spreadsheet would run as a formula gets a leading apostrophe. */
const quoted = (text) => `"${text.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"`;

export function saveCsv(file, records) {
  const lines = records.map((record) => `${record.map((cell) => cell.number ?? quoted(cell)).join(",")}\r\n`);
  const link = element("a", {
    download: file,
    href: URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" })),
  });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}
