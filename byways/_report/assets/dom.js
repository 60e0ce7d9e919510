// Builds elements and formats numbers. Strings only ever become text nodes, so names stay text.

export const byId = (id) => document.getElementById(id);

export function element(tag, { style, ...properties }, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.style, style);
  made.append(...children.flat().filter(Boolean));
  return made;
}

const digits = (number, places) => number.toLocaleString("en", { minimumFractionDigits: places, maximumFractionDigits: places });
export const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 2 });
export const percent = (share) => `${digits(100 * share, 1)}%`;
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export function duration(seconds) {
  if (seconds >= 1) return `${digits(seconds, 2)} s`;
  return seconds >= 1e-3 ? `${digits(seconds * 1e3, 2)} ms` : `${digits(seconds * 1e6, 1)} us`;
}

export function size(bytes) {
  if (bytes >= 2 ** 30) return `${digits(bytes / 2 ** 30, 2)} GiB`;
  return bytes >= 2 ** 20 ? `${digits(bytes / 2 ** 20, 2)} MiB` : `${digits(bytes / 2 ** 10, 2)} KiB`;
}

export const range = (bounds, format) => [...new Set(bounds.map(format))].join(" to ");

// Keeps a path's last folder and its file.
export const shortSource = (source) => source.replace(/(^| )\/.*\/([^/]*\/[^/]*)$/, "$1$2");
export const sourceText = (source) => element("span", { title: source }, shortSource(source));

export const swatch = (colour) => element("span", { className: "swatch", style: { background: colour } });

export function legend(entries) {
  const items = entries.map(({ title, colour }) => element("span", {}, swatch(colour), title));
  return element("div", { className: "legend" }, items);
}

// One bar of `parts`, each with a title, a colour and an amount. `whole` is the amount that fills its width.
export function stack(parts, whole) {
  const total = sum(parts.map((part) => part.amount));
  const pieces = parts.map(({ title, colour, amount }) =>
    element("span", { title, style: { background: colour, width: `${(100 * amount) / total}%` } }));
  return element("div", { className: "stack", style: { width: `${(100 * total) / (whole ?? total)}%` } }, pieces);
}

export function labelledStack(label, parts, format) {
  const total = sum(parts.map((part) => part.amount));
  const shown = parts.filter((part) => part.amount > 0 || part.isAlwaysListed);
  const entries = shown.map(({ title, colour, amount }) => ({ colour, title: `${title} ${format(amount)} (${percent(amount / total || 0)})` }));
  return element("div", { className: "split" }, element("span", {}, label), stack(shown), legend(entries));
}

// Each column has a `title`, a `cell(row)`, and maybe a `className` and a `width`.
export function tableOf(columns, rows) {
  const titles = columns.map(({ title, className = "", width }) => element("th", { className: className.replace("shapes", ""), style: { width } }, title));
  const lines = rows.map((row) =>
    element("tr", {}, columns.map(({ cell, className = "" }) => element("td", { className }, cell(row)))));
  return element("table", {}, element("thead", {}, element("tr", {}, titles)), element("tbody", {}, lines));
}

// A table of the `first` rows, and a button for the others.
export function shortTable(columns, rows, first) {
  const box = element("div", {}, tableOf(columns, rows.slice(0, first)));
  if (rows.length > first) {
    const onclick = () => box.replaceChildren(tableOf(columns, rows));
    box.append(element("p", {}, element("button", { className: "show-all", onclick }, `Show all ${count(rows.length)}`)));
  }
  return box;
}

export function fillSelect(select, titles, onChoice) {
  select.replaceChildren(...titles.map((title) => element("option", {}, title)));
  select.onchange = () => onChoice(select.selectedIndex);
}
