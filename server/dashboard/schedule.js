// One stored schedule, in the names of one of its aliases.

import { get, getText } from "./api.js";
import { predictedAgainstMeasured, roofline } from "./charts.js";
import { el, heading, link, pair, section } from "./dom.js";
import { choicesSection, limitsSection, loopNestSection, overview } from "./explanation.js";
import { callingSection, exportsSection } from "./exports.js";

/** Gives a stored result. A job may link to an alias that was past the limit, and so was not kept. */
export const stored = (id, alias) =>
  get(`schedules/${id}`, { alias }).catch((error) => {
    if (alias && error.status === 404) return get(`schedules/${id}`);
    throw error;
  });

/** Links to the same result under its other names. Inputs are shown where a name alone is ambiguous. */
function otherNames({ id, name: own, aliases, alias: shown }) {
  const others = aliases.filter(({ alias, name, inputs }) => alias !== shown && (inputs || name !== own));
  const uses = Map.groupBy(aliases, ({ name }) => name);
  const label = ({ name, inputs }) => (inputs && uses.get(name).length > 1 ? `${name}(${inputs.join(", ")})` : name);
  const links = others.map((other) => link(`schedules/${id}`, label(other), { alias: other.alias }));
  return links.length ? el("div", { className: "names" }, links) : null;
}

export async function schedulePage({ id, fields }) {
  const [schedule, sample] = await Promise.all([stored(id, fields.alias), get(`schedules/${id}/sample`)]);
  const alias = schedule.aliases.some((one) => one.alias === fields.alias) ? fields.alias : null;
  const roof = roofline(schedule);
  return [
    el("div", { className: "title" }, heading(schedule.name), link("schedules", "Compare with another", { pick: id })),
    el("section", {}, overview(schedule, { "Also asked as": otherNames(schedule) })),
    exportsSection(schedule, (format) => getText(`schedules/${id}/export/${format}`, { alias })),
    choicesSection(schedule),
    limitsSection(schedule),
    pair(roof && section("Roofline", roof), section("Predicted against measured", predictedAgainstMeasured(sample))),
    loopNestSection(schedule),
    callingSection(schedule),
  ];
}
