// Elements. Text only ever enters the page as text nodes, never as markup.

import { query } from "./api.js";

export const present = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

export function el(tag, { dataset, style, ...properties } = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  Object.assign(element.dataset, dataset);
  Object.assign(element.style, style);
  element.append(...present(children));
  return element;
}

export const section = (title, ...children) => el("section", {}, el("h2", {}, title), children);
export const heading = (title) => el("h1", { tabIndex: -1 }, title);
export const note = (...children) => el("p", { className: "note" }, children);
export const row = (...children) => el("div", { className: "row" }, children);
export const pair = (...children) => el("div", { className: "pair" }, children);
export const code = (text) => el("pre", { tabIndex: 0 }, text);
export const link = (path, text, fields = {}) => el("a", { href: `#${path}${query(fields)}` }, text);
export const button = (text, onclick, more = {}) => el("button", { type: "button", onclick, ...more }, text);
export const stateOf = (job) => el("span", { className: job.state }, job.cancelling ? "cancelling" : job.state);

/** A list of named facts. Those without a value are left out. */
export function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value != null);
  const item = ([name, value]) => el("div", { dataset: { key: name } }, el("dt", {}, name), el("dd", {}, value));
  return el("dl", {}, known.map(item));
}

/**
 * A table. `columns` maps each heading to a function of the row, and one that starts with ">" is of numbers.
 * `keyOf` tells a row from the others when the table is refreshed.
 */
export function table(columns, rows, keyOf = (_, position) => position) {
  const shown = Object.entries(columns).map(([title, show]) => ({
    title: title.replace(/^>/, ""),
    className: title.startsWith(">") ? "number" : "",
    show,
  }));
  const head = el("tr", {}, shown.map(({ title, className }) => el("th", { className, scope: "col" }, title)));
  const line = (item, position) =>
    el("tr", { dataset: { key: keyOf(item, position) } },
      shown.map(({ title, className, show }) =>
        el("td", { className, dataset: { label: title } }, el("div", {}, show(item)))),
    );
  return el("table", {}, el("thead", {}, head), el("tbody", {}, rows.map(line)));
}

/** A horizontal bar that fills a `share` of its place, with a text after it. */
export function bar(share, text, kind = "") {
  const filled = el("span", { className: kind, style: { width: `${100 * share}%` } });
  return el("div", { className: "bar" }, el("span", { className: "track" }, filled), el("span", {}, text));
}

export function save(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}

/** Saves a CSV under a name made from a title. Without the byte-order mark, Excel would garble accents. */
export function saveTable(title, text) {
  save(`${title.replace(/[^\p{L}\p{N}]+/gu, "_").slice(0, 80)}.csv`, `\ufeff${text}`);
}
