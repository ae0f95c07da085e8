// One job, live.

import { follow, get, getText, isActive, pause, post } from "./api.js";
import { curve, predictedAgainstMeasured } from "./charts.js";
import { el, facts, guarded, hardware, link, moment, percent, save, seconds, section, showProblem, table } from "./dom.js";
import { stateOf } from "./lists.js";

const COLUMNS = {
  Workload: (row) => (row.id ? link(`schedules/${row.id}`, row.name) : row.name),
  ">Count": (row) => row.count,
  ">Latency": (row) => seconds(row.latency_s),
  ">Total": (row) => seconds(row.total_s),
  ">Share": (row) => percent(row.share),
  Result: (row) => (row.error ? el("span", { className: "failed" }, row.error) : (row.match ?? "not yet")),
};

export async function jobPage(signal, id) {
  const [about, curveBox, scatterBox, tableBox] = [el("section"), el("div"), el("div"), el("div")];
  const shownWorkload = el("select");
  const points = new Map(); // by the workload's position
  const trials = [];
  let cursor = ""; // of the last page of trials, which may still grow
  let settled = 0; // trials before that page
  let job;

  async function readTrials() {
    for (let more = true; more && settled < 20_000; ) {
      const page = await get(`jobs/${id}/trials?limit=200${cursor}`);
      trials.splice(settled, Infinity, ...page.items);
      if ((more = page.next_cursor)) [cursor, settled] = [`&cursor=${more}`, trials.length];
    }
  }

  function drawCurve() {
    const own = points.get(Number(shownWorkload.value)) ?? [];
    curveBox.replaceChildren(curve(own, "best so far, as the search timed it"));
  }

  async function draw() {
    let summary;
    [job, summary] = await Promise.all([get(`jobs/${id}`), get(`jobs/${id}/summary`), readTrials()]);
    const { seconds: most, trials: mostTrials } = job.budget;
    const cancel = guarded(() => post(`jobs/${id}/cancel`));
    about.replaceChildren(
      el("h1", {}, job.name),
      facts({
        State: stateOf(job),
        "Waiting for": job.waiting_for,
        Error: job.error,
        Target: hardware(job.target),
        Spent: `${job.spent_s.toFixed(1)} s${most ? ` of ${most}` : ""}`,
        Trials: `${job.trials}${mostTrials ? ` of ${mostTrials}` : ""}`,
        "Total latency": seconds(summary.total_s || null),
        Submitted: moment(job.created_at),
      }),
      el("button", { onclick: cancel, hidden: !isActive(job) }, "Cancel, and keep the best so far"),
    );
    tableBox.replaceChildren(table(COLUMNS, summary.rows));
    scatterBox.replaceChildren(predictedAgainstMeasured(trials));
  }

  let isPinned = false; // until the user picks a workload, the curve follows the one being tuned
  shownWorkload.onchange = () => ((isPinned = true), drawCurve());
  function onEvents(events) {
    for (const { position, name, elapsed_s, best_s } of events.filter((e) => e.kind === "progress" && e.best_s)) {
      if (!points.has(position)) {
        points.set(position, []);
        shownWorkload.append(el("option", { value: position }, name));
      }
      points.get(position).push([elapsed_s, best_s]);
      if (!isPinned) shownWorkload.value = position;
    }
    shownWorkload.hidden = points.size < 2;
    drawCurve();
  }

  async function refresh() {
    while (isActive(job) && (await pause(1000).then(() => !signal.aborted))) await draw().catch(showProblem);
  }

  await draw();
  onEvents([]);
  follow(id, signal, onEvents).catch(showProblem);
  refresh();
  shownWorkload.ariaLabel = "Workload";
  const download = guarded(async () => save(`${id}.csv`, await getText(`jobs/${id}/summary?format=csv`)));
  return [
    about,
    el("div", { className: "pair" },
      section("Latency against time", shownWorkload, curveBox),
      section("Predicted against measured", scatterBox),
    ),
    section("Results", tableBox, el("div", { className: "row" }, el("button", { onclick: download }, "Download CSV"))),
  ];
}
