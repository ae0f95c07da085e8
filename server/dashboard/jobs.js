// The list of jobs, under the form for a new one.

import { heading, link, section, stateOf } from "./dom.js";
import { count, hardware, moment } from "./formats.js";
import { jobForm } from "./job_form.js";
import { pager } from "./pager.js";

const COLUMNS = {
  Job: (job) => link(`jobs/${job.id}`, job.name),
  State: (job) => [stateOf(job), job.waiting_for && " (no worker)"],
  Target: (job) => hardware(job.target),
  ">Priority": (job) => String(job.priority),
  ">Trials": (job) => count(job.trials),
  Submitted: (job) => moment(job.created_at),
};

export async function jobsPage({ signal }) {
  const whenEmpty = () => "No job has been submitted yet.";
  const [form, jobs] = await Promise.all([
    jobForm(),
    pager({ path: "jobs", columns: COLUMNS, keyOf: (job) => job.id, whenEmpty }),
  ]);
  jobs.follow(signal);
  return [heading("Jobs"), section("New job", form), section("Submitted", jobs.element)];
}
