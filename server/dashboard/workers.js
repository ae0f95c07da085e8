// The workers that are present.

import { el, heading, link, note } from "./dom.js";
import { hardware } from "./formats.js";
import { pager } from "./pager.js";

const COLUMNS = {
  Worker: (worker) => worker.name,
  Hardware: (worker) => hardware(worker.target),
  Id: (worker) => worker.target.id,
  Job: (worker) => (worker.job_id ? link(`jobs/${worker.job_id}`, worker.job_id.slice(0, 8)) : "idle"),
};

export async function workersPage({ signal }) {
  const whenEmpty = () => "No worker is present.";
  const workers = await pager({ path: "workers", columns: COLUMNS, keyOf: (worker) => worker.name, whenEmpty });
  workers.follow(signal);
  return [heading("Workers"), el("section", {}, workers.element, note("An id can be a job's or a lookup's target."))];
}
