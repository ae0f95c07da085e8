// A schedule explained. Its sentences come from the server, and are those of `tilewright explain`.

import { code, el, facts, section } from "./dom.js";
import { capitalized, hardware } from "./formats.js";

const HEADLINE = ["match", "latency"];

export const sentences = (texts) => texts.map((text) => el("p", {}, text));

const titled = (pairs, show = (value) => value) =>
  Object.fromEntries(pairs.map(([name, value]) => [capitalized(name), show(value)]));

export function inputsOf({ workload }) {
  const described = ([name, input]) =>
    input.dtype ? `${name}: ${input.dtype}[${input.shape.join(", ")}]` : `${name} = ${input}`;
  return Object.entries(workload.inputs).map(described).join(", ");
}

export const programOf = ({ workload }) => code(workload.loops ?? workload.program.join("\n"));

/** The facts that say what a schedule is for, where it comes from, and how fast it is. */
export function overview(explained, more = {}) {
  const { figures, checked } = explained;
  return facts({
    Target: hardware(explained.target),
    Match: figures.match,
    Checked: checked
      ? el("span", { className: "succeeded" }, "Yes: this very code was compared with a reference.")
      : "No: this very code has not been run. Tuning checks it.",
    Latency: figures.latency,
    Op: explained.from_op,
    Inputs: inputsOf(explained),
    Program: programOf(explained),
    ...more,
  });
}

export const choicesSection = ({ choices }) =>
  section("What the schedule does", facts(titled(Object.entries(choices), sentences)));

export const limitsSection = ({ figures }) =>
  section("What limits it", facts(titled(Object.entries(figures).filter(([name]) => !HEADLINE.includes(name)))));

export const loopNestSection = ({ loop_nest: nest, key }) =>
  section("Loop nest", code(nest), el("h3", {}, "Key"), el("div", { className: "key" }, facts(key)));
