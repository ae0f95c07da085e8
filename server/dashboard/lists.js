// The pages that list: jobs with the form for a new one, schedules and workers.

import { get, pause, post, upload } from "./api.js";
import { el, field, guarded, hardware, link, moment, note, seconds, section, showProblem, table } from "./dom.js";

const EXAMPLE = '{"op": "matmul", "m": 512, "n": 512, "k": 512}';

export const stateOf = (job) =>
  el("span", { className: job.state }, job.cancelling ? "cancelling" : job.state);

/** Calls `draw` again every two seconds, until the page is left. */
async function keepFresh(signal, draw) {
  while (await pause(2000).then(() => !signal.aborted)) await draw().catch(showProblem);
}

/** A table of one page of a list, with buttons to the others. */
function pager(path, columns, whenEmpty) {
  const element = el("div");
  let cursors = [];
  let shown;
  async function draw() {
    const asked = path() + (cursors.length ? `&cursor=${cursors.at(-1)}` : "");
    const page = await get(asked);
    if (shown === (shown = asked + JSON.stringify(page))) return;
    const button = (textContent, to) => el("button", { textContent, onclick: guarded(() => go(to)) });
    const newer = cursors.length > 0 && button("Newer", cursors.slice(0, -1));
    const older = page.next_cursor && button("Older", [...cursors, page.next_cursor]);
    element.replaceChildren(table(columns, page.items, whenEmpty), el("div", { className: "row" }, newer, older));
  }
  const go = (to) => ((cursors = to), draw());
  return { element, draw, restart: () => go([]) };
}

async function jobForm() {
  const { items: targets } = await get("targets");
  const choices = targets.sort((a, b) => b.workers - a.workers).map(({ id, name, workers }) =>
    el("option", { value: name.includes(":") ? name : id }, `${name}: ${workers} worker(s)`),
  );
  const text = el("textarea", { rows: 4, value: EXAMPLE, spellcheck: false });
  const file = el("input", { type: "file" });
  const sizes = el("input", { placeholder: "batch=1 length=128" });
  const target = el("select", {}, choices);
  const number = (properties) => el("input", { type: "number", ...properties });
  const budget = number({ value: 10, min: 0.1, step: "any", required: true });
  const [threads, priority] = [number({ min: 1, placeholder: "all" }), number({ value: 0 })];
  const button = el("button", { type: "submit" }, "Tune");

  async function submit() {
    const [chosen] = file.files;
    const name = encodeURIComponent(chosen?.name ?? "the text");
    const dims = sizes.value.split(/[ ,]+/).filter(Boolean).map((size) => `&dim=${encodeURIComponent(size)}`);
    const listing = await upload(`workloads?name=${name}${dims.join("")}`, chosen ?? text.value);
    const left = [...listing.ignored_columns, ...listing.skipped.map((skipped) => skipped.name)];
    if (left.length && !confirm(`These will be left out: ${left.slice(0, 30).join(", ")}`)) return;
    const job = await post("jobs", {
      workloads: listing.workloads,
      target: target.value,
      seconds: budget.valueAsNumber,
      threads: threads.valueAsNumber || null,
      priority: priority.valueAsNumber || 0,
    });
    location.hash = `jobs/${job.id}`;
  }

  const onsubmit = guarded(() => {
    button.disabled = true;
    return submit().finally(() => (button.disabled = false));
  });
  const options = [
    field("or a file or ONNX model", file), field("The model's open sizes", sizes),
    field("Target", target), field("Seconds", budget),
    field("Threads", threads), field("Priority", priority), button,
  ];
  return el("form", { onsubmit }, field("Workloads, as JSON, YAML or CSV", text), el("div", { className: "row" }, options));
}

export async function jobsPage(signal) {
  const jobs = pager(() => "jobs?limit=25", {
    Job: (job) => link(`jobs/${job.id}`, job.name),
    State: (job) => [stateOf(job), job.waiting_for && " (no worker)"],
    Target: (job) => hardware(job.target),
    ">Priority": (job) => job.priority,
    ">Trials": (job) => job.trials,
    Submitted: (job) => moment(job.created_at),
  }, "No job has been submitted yet.");
  const [form] = await Promise.all([jobForm(), jobs.draw()]);
  keepFresh(signal, jobs.draw);
  return [section("New job", form), section("Jobs", jobs.element)];
}

export async function schedulesPage() {
  const name = el("input", { type: "search" });
  const schedules = pager(() => `schedules?limit=25&name=${encodeURIComponent(name.value)}`, {
    Workload: (result) => link(`schedules/${result.id}`, result.name),
    Inputs: (result) => [
      ...result.input_shapes.map((shape) => shape.join("×") || "scalar"),
      ...Object.entries(result.dims).map(([dim, range]) => `${dim}=${range.join("..")}`),
    ].join(", "),
    Target: (result) => hardware(result.target),
    ">Latency": (result) => seconds(result.latency_s) ?? "stale",
    Measured: (result) => moment(result.measured_at),
  }, "No schedule matches.");
  await schedules.draw();
  const search = [field("Name contains", name), el("button", { type: "submit" }, "Search")];
  const form = el("form", { className: "row", onsubmit: guarded(schedules.restart) }, search);
  return [section("Schedules", form, schedules.element)];
}

export async function workersPage(signal) {
  const workers = pager(() => "workers?", {
    Worker: (worker) => worker.name,
    Hardware: (worker) => hardware(worker.target),
    Id: (worker) => worker.target.id,
    Job: (worker) => (worker.job_id ? link(`jobs/${worker.job_id}`, worker.job_id.slice(0, 8)) : "idle"),
  }, "No worker is present.");
  await workers.draw();
  keepFresh(signal, workers.draw);
  return [section("Workers", workers.element, note("An id can be a job's or a lookup's target."))];
}
