// The list of stored schedules, with its search and the picking of two to compare.

import { button, el, heading, link, note, row } from "./dom.js";
import { hardware, moment, seconds, someOf } from "./formats.js";
import { blame, field, form, submitButton } from "./forms.js";
import { go, keepInAddress, memory } from "./navigation.js";
import { pager } from "./pager.js";

const TYPING_PAUSE_MS = 200;

const folded = (text) => text.toLowerCase().replace(/[\s_-]+/g, "");

/** A result's further names, with those first that the search may have found it by. */
function otherNames({ name, names }, search) {
  const words = search.split(/\s+/).map(folded);
  const hits = (other) => words.filter((word) => folded(other).includes(word)).length;
  const others = names.filter((other) => other !== name).sort((a, b) => hits(b) - hits(a));
  return others.length > 0 && note(`also ${someOf(others)}`);
}

const inputsOf = ({ input_shapes: shapes, dims }) =>
  [
    ...shapes.map((shape) => shape.join("×") || "scalar"),
    ...Object.entries(dims).map(([dim, range]) => `${dim}=${range.join("..")}`),
  ].join(", ");

export async function schedulesPage({ signal, fields }) {
  const kept = memory();
  kept.picked ??= fields.pick ? [fields.pick] : [];
  const search = el("input", { type: "search", value: fields.q ?? "", maxLength: 200, placeholder: "conv2d 56x56" });
  const searchField = field("Name, op or sizes", search, "grow");
  const compare = button("", () => go("compare", { first: kept.picked[0], second: kept.picked[1] }));
  let searched = fields.q ?? "";

  function pick(id, isPicked) {
    kept.picked = [...kept.picked.filter((other) => other !== id), ...(isPicked ? [id] : [])].slice(-2);
    Object.assign(compare, { textContent: `Compare (${kept.picked.length} of 2 picked)`, disabled: kept.picked.length < 2 });
  }

  const box = ({ id, name }) =>
    el("input", {
      type: "checkbox",
      ariaLabel: `Compare ${name}`,
      checked: kept.picked.includes(id),
      onchange: (event) => (pick(id, event.target.checked), results.redraw()),
    });
  const columns = {
    Workload: (result) => [link(`schedules/${result.id}`, result.name), otherNames(result, search.value)],
    Op: (result) => result.from_op?.split(" ")[0],
    Inputs: inputsOf,
    Target: (result) => hardware(result.target),
    ">Latency": (result) => [seconds(result.latency_s) ?? "stale", result.disturbed && note("disturbed")],
    Measured: (result) => moment(result.measured_at),
    Pick: box,
  };
  const results = await pager({
    path: "schedules",
    columns,
    keyOf: (result) => result.id,
    filters: () => ({ q: searched }),
    whenEmpty: () => (searched ? "No schedule matches." : "Nothing has been tuned yet."),
  });

  async function submit() {
    do {
      searched = search.value;
      await results.restart().catch(blame(search));
    } while (searched !== search.value);
    if (!signal.aborted) keepInAddress("schedules", { q: searched });
  }

  const searching = form(submit, row(searchField, submitButton("Search"), compare));
  let timer;
  search.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => searching.isConnected && searching.requestSubmit(), TYPING_PAUSE_MS);
  };
  pick(null, false);
  return [heading("Schedules"), el("section", {}, searching, results.element)];
}
