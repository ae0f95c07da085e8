// Elements and formats. Text only ever enters the page as text nodes, never as markup.

export function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

export const section = (title, ...children) => el("section", {}, el("h2", {}, title), ...children);
export const note = (text) => el("p", { className: "note" }, text);
export const link = (hash, text) => el("a", { href: `#${hash}` }, text);
export const field = (label, input) => el("label", {}, label, input);

export function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value != null);
  return el("dl", {}, known.flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
}

/** `columns` maps a heading to a function of the row. A heading that starts with ">" is of numbers. */
export function table(columns, rows, whenEmpty) {
  if (!rows.length) return note(whenEmpty);
  const cells = (tag, content) =>
    Object.entries(columns).map(([heading, show]) =>
      el(tag, { className: heading.startsWith(">") ? "number" : "" }, content(heading, show)),
    );
  const head = el("tr", {}, cells("th", (heading) => heading.replace(">", "")));
  const body = rows.map((row) => el("tr", {}, cells("td", (_, show) => show(row))));
  return el("table", {}, el("thead", {}, head), el("tbody", {}, body));
}

export function save(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}

/** An event handler whose failure shows at the top of the page. */
export const guarded = (handle) => async (event) => {
  event?.preventDefault?.();
  showProblem(null);
  await Promise.resolve(handle(event)).catch(showProblem);
};

export function showProblem(error) {
  Object.assign(document.querySelector("#problem"), { hidden: !error, textContent: error?.message ?? "" });
}

function scaled(value, units) {
  const [size, unit] = units.find(([size]) => value >= size * 0.9995) ?? units.at(-1);
  return `${Number((value / size).toPrecision(3))} ${unit}`;
}

export const seconds = (value) =>
  value == null ? null : scaled(value, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"], [1e-9, "ns"]]);
export const flops = (value) => scaled(value, [[1e12, "TFLOP/s"], [1e9, "GFLOP/s"], [1e6, "MFLOP/s"]]);
export const bytes = (value) => scaled(value, [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [1024, "KiB"], [1, "B"]]);
export const percent = (value) => (value == null ? null : `${(100 * value).toFixed(1)}%`);
export const moment = (value) => value && new Date(1000 * value).toLocaleString();

export function hardware(target) {
  if (typeof target === "string") return "any GPU";
  return target.kind === "cpu" ? `${target.name}, ${target.threads} thread(s)` : target.name;
}
