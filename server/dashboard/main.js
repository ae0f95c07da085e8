// Shows the page that the address names after its "#".

import { setToken } from "./api.js";
import { el, field, guarded, note, section, showProblem } from "./dom.js";
import { jobPage } from "./job.js";
import { jobsPage, schedulesPage, workersPage } from "./lists.js";
import { schedulePage } from "./schedule.js";

const PAGES = { jobs: [jobsPage, jobPage], schedules: [schedulesPage, schedulePage], workers: [workersPage, workersPage] };
let current = new AbortController();

function tokenPage(reason) {
  const token = el("input", { type: "password", size: 64, required: true, pattern: "[ -~]+" });
  const onsubmit = guarded(() => (setToken(token.value.trim()), show()));
  const form = el("form", { className: "row", onsubmit }, field("Token", token), el("button", { type: "submit" }, "Sign in"));
  return [section("This server needs a token", note(reason), form)];
}

async function show() {
  current.abort();
  const { signal } = (current = new AbortController());
  const [, name = "jobs", id] = location.hash.match(/^#(jobs|schedules|workers)(?:\/(\w+))?$/) ?? [];
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  showProblem(null);
  const parts = await PAGES[name][id ? 1 : 0](signal, id).catch((error) => {
    if (error.status === 401) return tokenPage(error.message);
    showProblem(error);
    return [];
  });
  if (!signal.aborted) document.querySelector("main").replaceChildren(...parts);
}

addEventListener("hashchange", show);
show();
