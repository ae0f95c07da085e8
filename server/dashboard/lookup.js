// The lookup: a form for an op or a program, and the answer with its explanation.

import { get, post, upload } from "./api.js";
import { el, heading, link, note, row, section } from "./dom.js";
import { choicesSection, limitsSection, loopNestSection, overview } from "./explanation.js";
import { callingSection, exportsSection } from "./exports.js";
import { blame, field, form, number, submitButton, targetChoice } from "./forms.js";
import { go, keepInAddress } from "./navigation.js";

const PROGRAM = "a program";
const EXAMPLE = '{"program": "Y[i,j] = relu(sum[k](X[i,k] * W[k,j]))", "inputs": {"X": [128, 256], "W": [256, 512]}}';
const OF_EVERY_OP = [{ name: "dtype", default: "float32" }, { name: "name" }];
const GRADES = {
  exact: "This very workload was tuned for this target.",
  nearest: "This was never tuned. The schedule is adapted from a similar result.",
  predicted: "This was never tuned. The schedule is the cost model's best guess.",
};

function tuneForm(entry, where) {
  const budget = number({ name: "seconds", value: 10, min: 0.1, step: "any", required: true });
  const submit = async () => {
    const job = await post("jobs", { workloads: [entry], ...where, seconds: budget.valueAsNumber });
    go(`jobs/${job.id}`);
  };
  return form(submit, row(field("Seconds", budget), submitButton("Tune it")));
}

function answerParts(answer, where) {
  const { id, workload, origin, from_op: op } = answer;
  const source = origin?.adapted_from;
  const links = {
    "Stored as": id && link(`schedules/${id}`, "the stored result, with its trials"),
    "Adapted from": source?.id && link(`schedules/${source.id}`, source.name),
  };
  const sourceOf = async (format) => (await post("lookup", { workload, ...where, format })).source;
  return [
    section("Answer",
      el("p", { className: "grade", role: "status" }, GRADES[answer.match]),
      overview(answer, links),
      tuneForm({ workload, from_op: op ?? "" }, where),
    ),
    exportsSection(answer, sourceOf),
    choicesSection(answer),
    limitsSection(answer),
    loopNestSection(answer),
    callingSection(answer),
  ];
}

export async function lookupPage({ signal, fields }) {
  const [{ items: ops }, { items: targets }] = await Promise.all([get("ops"), get("targets")]);
  const op = el("select", {}, [...ops.map(({ name }) => name), PROGRAM].map((name) => el("option", {}, name)));
  const text = el("textarea", { rows: 4, value: fields.text ?? EXAMPLE, spellcheck: false });
  const target = targetChoice(targets);
  const threads = number({ name: "threads", min: 1, placeholder: "all", value: fields.threads });
  const [parameters, answerBox] = [el("div"), el("div", { className: "stack" })];
  for (const [choice, value] of [[op, fields.op], [target, fields.target]]) {
    if ([...choice.options].some((option) => option.value === value)) choice.value = value;
  }

  function parameterField({ name, required = false, default: preset }) {
    const placeholder = required ? "required" : (preset ?? "");
    const value = (op.value === fields.op && fields[name]) || "";
    return field(name, el("input", { name, required, placeholder, value, autocapitalize: "off" }), "short");
  }

  function showParameters() {
    const chosen = ops.find(({ name }) => name === op.value);
    parameters.replaceChildren(
      ...(chosen
        ? [note(chosen.summary.replaceAll("`", "")), row([...chosen.parameters, ...OF_EVERY_OP].map(parameterField))]
        : [field("Workload, as JSON or YAML", text, "wide")]),
    );
  }

  async function typedWorkload() {
    const { workloads } = await upload("workloads", { name: "the text" }, text.value);
    if (workloads.length > 1) throw new Error(`The text has ${workloads.length} workloads, and a lookup takes one.`);
    return workloads[0];
  }

  async function submit() {
    answerBox.replaceChildren();
    const filled = [...parameters.querySelectorAll("input")].filter((input) => input.value.trim());
    const given = Object.fromEntries(filled.map((input) => [input.name, input.value.trim()]));
    const where = { target: target.value, threads: threads.valueAsNumber || null };
    const isProgram = op.value === PROGRAM;
    keepInAddress("lookup", { op: op.value, ...(isProgram ? { text: text.value } : given), ...where });
    const answer = await post("explain", {
      workload: isProgram ? await typedWorkload().catch(blame(text)) : { op: op.value },
      parameters: Object.entries(given).map((pair) => pair.join("=")),
      ...where,
    });
    if (!signal.aborted) answerBox.replaceChildren(...answerParts(answer, where));
  }

  const asking = form(submit,
    field("Op", op),
    parameters,
    row(field("Target", target), field("Threads", threads), submitButton("Look up")),
  );
  asking.addEventListener("input", () => answerBox.replaceChildren()); // it would answer another question
  op.onchange = showParameters;
  showParameters();
  if (fields.op) await asking.onsubmit(new SubmitEvent("submit"));
  return [heading("Lookup"), el("section", {}, asking), answerBox];
}
