// Files for the user to keep.
import { themeColour } from "./colours.js";

function save(name, blob) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 10000);
}

export const saveJson = (name, content) =>
  save(`${name}.json`, new Blob([JSON.stringify(content, null, 2)], { type: "application/json" }));

function cell(value) {
  const text = Array.isArray(value) ? value.join(" ") : String(value ?? "");
  // A spreadsheet would run such text as a formula.
  const isFormula = typeof value !== "number" && /^'*\s*[=+\-@]/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

export function saveCsv(name, columns, rows) {
  const lines = [columns, ...rows.map((row) => columns.map((column) => row[column]))];
  const text = lines.map((line) => `${line.map(cell).join(",")}\r\n`).join("");
  save(`${name}.csv`, new Blob([text], { type: "text/csv" }));
}

/** A canvas under its title, and over a line for each of `legend`'s labels and colours. */
export function savePng(title, canvas, legend) {
  const [scale, line] = [window.devicePixelRatio, 20];
  const copy = document.createElement("canvas");
  Object.assign(copy, { width: canvas.width, height: canvas.height + scale * line * (legend.length + 2) });
  const pen = copy.getContext("2d");
  pen.fillStyle = themeColour("card");
  pen.fillRect(0, 0, copy.width, copy.height);
  pen.drawImage(canvas, 0, scale * 1.5 * line);
  pen.scale(scale, scale);
  pen.font = "13px system-ui, sans-serif";
  pen.fillStyle = themeColour("text");
  pen.fillText(title, 12, line);
  legend.forEach(({ label, colour }, index) => {
    const y = canvas.height / scale + line * (index + 2.3);
    pen.fillStyle = colour;
    pen.fillRect(12, y - 9, 14, 9);
    pen.fillStyle = themeColour("text");
    pen.fillText(label, 32, y);
  });
  copy.toBlob((blob) => save(`${title.replace(/[^\w.-]+/g, "_")}.png`, blob));
}
