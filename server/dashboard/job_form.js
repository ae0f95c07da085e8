// The form that submits a job, from typed text or from a file.

import { get, post, upload } from "./api.js";
import { button, el, note, row } from "./dom.js";
import { percent } from "./formats.js";
import { blame, field, form, number, submitButton, targetChoice } from "./forms.js";
import { go, memory } from "./navigation.js";

const EXAMPLE = '{"op": "matmul", "m": 512, "n": 512, "k": 512}';
const OMISSIONS_SHOWN = 30;

/** Says what a listing leaves out of its file, one sentence for each thing. */
function omissions({ ignored_columns: columns, skipped }) {
  return [
    ...columns.map((column) => `The column ${column} means nothing to its op.`),
    ...skipped.map(({ name, reason }) => `${name}: ${reason}`),
  ];
}

function omissionsNotice(listing) {
  const [left, covered] = [omissions(listing), percent(listing.covered_flops)];
  return [
    el("strong", {}, "These will be left out."),
    el("ul", {}, left.slice(0, OMISSIONS_SHOWN).map((text) => el("li", {}, text))),
    left.length > OMISSIONS_SHOWN && note(`And ${left.length - OMISSIONS_SHOWN} more.`),
    covered && note(`The rest does ${covered} of the model's operations.`),
    submitButton("Tune the rest", { value: "anyway" }),
  ].filter(Boolean);
}

export async function jobForm() {
  const kept = memory();
  const [targets, ops] = await Promise.all([get("targets"), get("ops")]);
  const text = el("textarea", { rows: 4, value: EXAMPLE, spellcheck: false });
  const file = el("input", { type: "file", onchange: () => choose(file.files[0]) });
  const sizes = el("input", { placeholder: "batch=1 length=1..128" });
  const op = el("select", {}, el("option", { value: "" }, "none"), ops.items.map(({ name }) => el("option", {}, name)));
  const target = targetChoice(targets.items);
  const budget = number({ name: "seconds", value: 10, min: 0.1, step: "any", required: true });
  const threads = number({ name: "threads", min: 1, placeholder: "all" });
  const priority = number({ name: "priority", value: 0 });
  const fileNotice = el("span", { role: "status" });
  const remove = button("Remove the file", () => {
    choose(undefined);
    file.dispatchEvent(new Event("input", { bubbles: true })); // which clears the file's error
    text.focus();
  });
  const notice = el("div", { className: "notice", role: "status" });

  function choose(chosen) {
    const transfer = new DataTransfer();
    if (chosen) transfer.items.add(chosen);
    [kept.file, file.files] = [chosen, transfer.files];
    [text.disabled, remove.hidden] = [Boolean(chosen), !chosen];
    fileNotice.textContent = chosen ? `${chosen.name} is tuned in place of the text above.` : "";
  }

  async function submit(submitter) {
    const dim = sizes.value.replace(/\s*=\s*/g, "=").split(/[\s,]+/).filter(Boolean);
    const about = { name: kept.file?.name ?? "the text", op: op.value, dim };
    const listing = await upload("workloads", about, kept.file ?? text.value).catch((error) => {
      const isAboutSizes = /--dim|^a size is/.test(error.message);
      // The server names the command line's options.
      error.message = error.message.replace(/^--dim/, "This").replace("--dim ", "").replace("give --op", "choose one");
      blame(isAboutSizes ? sizes : kept.file ? file : text)(error);
    });
    if (omissions(listing).length && submitter?.value !== "anyway") {
      notice.replaceChildren(...omissionsNotice(listing));
      return notice.querySelector("button").focus();
    }
    const job = await post("jobs", {
      workloads: listing.workloads,
      name: kept.file?.name,
      target: target.value,
      seconds: budget.valueAsNumber,
      threads: threads.valueAsNumber || null,
      priority: priority.valueAsNumber || 0,
    });
    go(`jobs/${job.id}`);
  }

  choose(kept.file);
  const element = form(submit,
    field("Workloads, as JSON, YAML or CSV", text, "wide"),
    row(
      field("or a file or ONNX model", file),
      field("The model's open sizes", sizes),
      field("Op for rows with none", op),
    ),
    el("p", { className: "chosen" }, fileNotice, remove),
    row(
      field("Target", target), field("Seconds", budget), field("Threads", threads), field("Priority", priority),
      submitButton("Tune"),
    ),
    notice,
  );
  element.addEventListener("input", () => notice.replaceChildren());
  return element;
}
