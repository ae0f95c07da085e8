// Forms and buttons that talk to the server. An error shows beside its cause, until that has passed.

import { button, el } from "./dom.js";
import { memory } from "./navigation.js";

let fieldsMade = 0;

export const problemBox = () => el("p", { className: "problem", role: "alert", hidden: true });

export function showProblem(box, error) {
  const text = error?.message ?? "";
  if (box.textContent !== text) Object.assign(box, { hidden: !error, textContent: text });
}

/** A labelled control with a place for its error. Back restores what was entered in it. */
export function field(label, control, className = "") {
  const [problem, kept] = [problemBox(), (memory().fields ??= {})];
  control.id = `field-${++fieldsMade}`;
  problem.id = `${control.id}-problem`;
  control.setAttribute("aria-describedby", problem.id);
  if (!["file", "password"].includes(control.type)) {
    if (label in kept) control.value = kept[label];
    control.addEventListener("input", () => (kept[label] = control.value));
  }
  return el("div", { className: `field ${className}` }, el("label", { htmlFor: control.id }, label), control, problem);
}

/** Gives a handler for a failed promise, which marks this control as the cause. */
export const blame = (control) => (error) => {
  throw Object.assign(error, { control });
};

/** Finds the control whose name comes first in an error's message, as the server's name for a field does. */
function namedControl(element, message) {
  const controls = [...element.elements].filter((control) => control.name && !control.closest("[hidden]"));
  const words = message.match(/(?<![\w'])\w+/g) ?? [];
  return words.map((word) => controls.find((control) => control.name === word)).find(Boolean);
}

/** A form that runs `submit`, one run at a time. */
export function form(submit, ...children) {
  const general = problemBox();
  const element = el("form", {}, children, general);
  function clear() {
    for (const box of element.querySelectorAll(".problem")) showProblem(box, null);
    for (const control of element.elements) control.ariaInvalid = null;
  }
  element.addEventListener("input", clear);
  element.onsubmit = async (event) => {
    event.preventDefault();
    if (element.ariaBusy) return;
    clear();
    element.ariaBusy = "true";
    try {
      await submit(event.submitter);
    } catch (error) {
      const control = error.control ?? (error.status === 422 && namedControl(element, error.message));
      showProblem(control ? control.parentElement.querySelector(".problem") : general, error);
      if (control) Object.assign(control, { ariaInvalid: "true" }).focus();
    }
    element.ariaBusy = null;
  };
  return element;
}

export const submitButton = (text, more = {}) => el("button", { type: "submit", ...more }, text);

/** A button whose failure shows beside it. */
export function actionButton(text, act) {
  const problem = problemBox();
  const onclick = () => (showProblem(problem, null), act().catch((error) => showProblem(problem, error)));
  return el("div", { className: "action" }, button(text, onclick), problem);
}

export const number = (properties) => el("input", { type: "number", ...properties });

/** A choice among the server's targets, with those first that some worker has. */
export function targetChoice(targets) {
  const option = ({ id, name, workers }) =>
    el("option", { value: name.includes(":") ? name : id }, workers ? name : `${name} (no worker)`);
  return el("select", { name: "target" }, targets.toSorted((a, b) => b.workers - a.workers).map(option));
}
