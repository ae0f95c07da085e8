// The address after the "#", and what each entry of the browser's history remembers.

import { query } from "./api.js";

const memories = new Map();

/** Gives an object that lasts as long as this entry of the history, so that Back finds it again. */
export function memory() {
  if (!memories.has(history.state)) {
    history.replaceState(Math.random(), "");
    memories.set(history.state, {});
  }
  return memories.get(history.state);
}

export function address() {
  const [path, ...rest] = location.hash.slice(1).split("?");
  const [name, id] = (path || "jobs").split("/");
  return { name, id, fields: Object.fromEntries(new URLSearchParams(rest.join("?"))) };
}

export function go(path, fields = {}) {
  location.hash = path + query(fields);
}

/** Puts a page's fields into its address without making a new entry, so a reload or a link keeps them. */
export function keepInAddress(path, fields) {
  history.replaceState(history.state, "", `#${path}${query(fields)}`);
}
