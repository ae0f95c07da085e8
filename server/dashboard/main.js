// Shows the page that the address names after its "#".

import { get, setToken } from "./api.js";
import { button, el, heading, note, present, row } from "./dom.js";
import { blame, field, form, problemBox, showProblem, submitButton } from "./forms.js";
import { address, memory } from "./navigation.js";

// For each page: its module, which is loaded when it is first shown, its function, and its entry in the menu.
const PAGES = new Map([
  ["jobs", ["jobs", "jobsPage", "jobs"]],
  ["jobs/ID", ["job", "jobPage", "jobs"]],
  ["lookup", ["lookup", "lookupPage", "lookup"]],
  ["schedules", ["schedules", "schedulesPage", "schedules"]],
  ["schedules/ID", ["schedule", "schedulePage", "schedules"]],
  ["compare", ["comparison", "comparisonPage", "schedules"]],
  ["studies", ["studies", "studiesPage", "studies"]],
  ["study", ["studies", "studyPage", "studies"]],
  ["workers", ["workers", "workersPage", "workers"]],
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

async function partsOf(module, page, given) {
  if (!module) throw new Error("There is no page at this address.");
  return (await import(`./${module}.js`))[page](given);
}

async function show() {
  if (current) {
    current.kept.scrolled = scrollY;
    current.controller.abort();
  }
  const isFirst = !current;
  const { kept, controller: { signal } } = (current = { kept: memory(), controller: new AbortController() });
  const { name, id, fields } = address();
  const [module, page, entry] = PAGES.get(id ? `${name}/ID` : name) ?? [];
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${entry}` ? "page" : null;
  main.inert = true;
  const parts = await partsOf(module, page, { signal, id: id && encodeURIComponent(id), fields }).catch(failurePage);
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
