// A schedule's exports, and how to call it.

import { button, code, el, note, row, save, section } from "./dom.js";
import { problemBox, showProblem } from "./forms.js";

/** `sourceOf` gives a promise of the export in a format. */
export function exportsSection({ calling: { files } }, sourceOf) {
  const [shown, problem] = [el("div"), problemBox()];
  let wanted;

  async function show(format) {
    wanted = format;
    for (const one of buttons) one.ariaPressed = one.textContent === format;
    shown.replaceChildren(note("Writing it…"));
    showProblem(problem, null);
    const [text, error] = await sourceOf(format).then((source) => [source], (refusal) => [null, refusal]);
    if (wanted !== format) return;
    const download = button(`Download ${files[format]}`, () => save(files[format], text));
    shown.replaceChildren(...(error ? [] : [row(download), code(text)]));
    showProblem(problem, error);
  }

  const buttons = Object.keys(files).map((format) => button(format, () => show(format), { ariaPressed: false }));
  return section("Exports", row(buttons), problem, shown);
}

/** Writes a value as Python would. */
function literal(value) {
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, item]) => `${literal(key)}: ${literal(item)}`).join(", ")}}`;
}

function pythonCall({ workload, target, calling }) {
  const threads = target.kind === "cpu" ? `, threads=${target.threads}` : "";
  return [
    "import tilewright as tw",
    "",
    "workload = {",
    ...Object.entries(workload).map(([key, value]) => `    ${literal(key)}: ${literal(value)},`),
    "}",
    `with tw.Client(${literal(new URL(".", location).href)}) as client:`,
    `    kernel = client.lookup(workload, target=${literal(target.name.includes(":") ? target.name : target.id)}${threads})`,
    calling.python,
  ].join("\n");
}

export function callingSection(explained) {
  const { c: example, files } = explained.calling;
  const labelled = (label, text) => Object.assign(code(text), { role: "group", ariaLabel: label });
  return section("How to call it",
    el("h3", {}, "From Python"),
    labelled("Python", pythonCall(explained)),
    example && [
      el("h3", {}, "From C"),
      note(`Download the export ${files.c}, save this beside it as main.c, and build both with the command.`),
      labelled("main.c", example.source),
      labelled("Command", example.command),
    ],
    files.cuda && note(`From CUDA C++: the first comment of ${files.cuda} has the command and the calls.`),
  );
}
