// Shows the page that the address names after its "#".

import { get, setToken } from "./api.js";
import { comparisonPage } from "./comparison.js";
import { button, el, heading, note, present, row } from "./dom.js";
import { blame, field, form, problemBox, showProblem, submitButton } from "./forms.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { lookupPage } from "./lookup.js";
import { address, memory } from "./navigation.js";
import { schedulePage } from "./schedule.js";
import { schedulesPage } from "./schedules.js";
import { studiesPage, studyPage } from "./studies.js";
import { workersPage } from "./workers.js";

// Each page's function, and the entry of the menu that it belongs to.
const PAGES = new Map([
  ["jobs", [jobsPage, "jobs"]],
  ["jobs/ID", [jobPage, "jobs"]],
  ["lookup", [lookupPage, "lookup"]],
  ["schedules", [schedulesPage, "schedules"]],
  ["schedules/ID", [schedulePage, "schedules"]],
  ["compare", [comparisonPage, "schedules"]],
  ["studies", [studiesPage, "studies"]],
  ["study", [studyPage, "studies"]],
  ["workers", [workersPage, "workers"]],
]);
const main = document.querySelector("main");
let current;

function tokenPage(reason) {
  const token = el("input", { type: "password", size: 64, required: true, pattern: "[ -~]+" });
  async function submit() {
    setToken(token.value.trim());
    await get("workers").catch(blame(token));
    await show();
  }
  const signIn = form(submit, row(field("Token", token), submitButton("Sign in")));
  return [heading("This server needs a token"), el("section", {}, note(reason), signIn)];
}

function failurePage(error) {
  if (error.status === 401) return tokenPage(error.message);
  const problem = problemBox();
  showProblem(problem, error);
  return [heading("This page cannot be shown"), el("section", {}, problem, row(button("Try again", show)))];
}

async function missingPage() {
  throw new Error("There is no page at this address.");
}

async function show() {
  if (current) {
    current.kept.scrolled = scrollY;
    current.controller.abort();
  }
  const isFirst = !current;
  const { kept, controller: { signal } } = (current = { kept: memory(), controller: new AbortController() });
  const { name, id, fields } = address();
  const [page, entry] = PAGES.get(id ? `${name}/ID` : name) ?? [missingPage];
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${entry}` ? "page" : null;
  main.inert = true;
  const parts = await page({ signal, id: id && encodeURIComponent(id), fields }).catch(failurePage);
  if (signal.aborted) return;
  main.inert = false;
  main.replaceChildren(...present(parts));
  const title = main.querySelector("h1");
  document.title = `${title.textContent} · Tilewright`;
  if (!isFirst) title.focus({ preventScroll: true });
  scrollTo(0, kept.scrolled ?? 0);
}

history.scrollRestoration = "manual";
addEventListener("hashchange", show);
show();
