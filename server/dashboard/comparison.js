// Two stored schedules side by side.

import { code, el, heading, link, note, pair, section, table } from "./dom.js";
import { inputsOf, sentences } from "./explanation.js";
import { capitalized, hardware, plain } from "./formats.js";
import { stored } from "./schedule.js";

/** Gives all that is said of a schedule, as sentences by topic. */
function topicsOf(schedule) {
  const { match, latency, ...limits } = schedule.figures;
  const about = { target: hardware(schedule.target), inputs: inputsOf(schedule), match, latency };
  return { ...about, ...schedule.choices, ...limits };
}

function verdict(both) {
  if (!both.every((one) => one.latency_s)) return "One of them has no current latency.";
  const ratio = both[1].latency_s / both[0].latency_s;
  const caveat = both[0].workload_key === both[1].workload_key ? "" : " They do not compute the same.";
  return `The ${ratio > 1 ? "second" : "first"} takes ${plain(Math.max(ratio, 1 / ratio))} times as long.${caveat}`;
}

export async function comparisonPage({ fields: { first, second } }) {
  if (!first || !second) throw new Error("Pick two results to compare from the list of schedules.");
  const both = await Promise.all([first, second].map((id) => stored(encodeURIComponent(id))));
  const topics = both.map(topicsOf);
  const differs = (name) => String(topics[0][name]) !== String(topics[1][name]);
  const cell = (side) => (name) =>
    el("div", { className: differs(name) ? "" : "note" }, sentences([topics[side][name] ?? "none"].flat()));
  const columns = {
    Topic: (name) => el(differs(name) ? "strong" : "span", {}, capitalized(name)),
    [`First: ${both[0].name}`]: cell(0),
    [`Second: ${both[1].name}`]: cell(1),
  };
  const names = Object.keys({ ...topics[0], ...topics[1] });
  return [
    heading("Comparison"),
    el("section", { className: "comparison" },
      el("p", {}, verdict(both)),
      note("Topics that differ are in bold."),
      table(columns, names),
    ),
    pair(both.map((one) => section(link(`schedules/${one.id}`, one.name), code(one.loop_nest)))),
  ];
}
