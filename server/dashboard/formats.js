// Quantities and names, written for people.

const NAMES_SHOWN = 4;

export const plain = (value) => String(Number(value.toPrecision(3)));

function scaled(value, units) {
  const [size, unit] = units.find(([size]) => value >= size * 0.9995) ?? units.at(-1);
  return `${plain(value / size)} ${unit}`;
}

export const seconds = (value) => (value == null ? null : scaled(value, [[1, "s"], [1e-3, "ms"], [1e-6, "us"]]));
export const flops = (value) => scaled(value, [[1e12, "TFLOP/s"], [1e9, "GFLOP/s"], [1e6, "MFLOP/s"]]);
export const percent = (value, digits = 1) => (value == null ? null : `${(100 * value).toFixed(digits)}%`);
export const moment = (value) => value && new Date(1000 * value).toLocaleString();
export const count = (value) => value.toLocaleString("en");
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const capitalized = (text) => text[0].toUpperCase() + text.slice(1);

export function hardware(target) {
  if (typeof target === "string") return "any GPU";
  return target.kind === "cpu" ? `${target.name}, ${counted(target.threads, "thread")}` : target.name;
}

export function someOf(names, most = NAMES_SHOWN) {
  const more = names.length - most;
  return names.slice(0, most).join(", ") + (more > 0 ? ` and ${count(more)} more` : "");
}
