// One job, live.

import { get, getText, post } from "./api.js";
import { predictedAgainstMeasured, searchCurve } from "./charts.js";
import { el, facts, heading, link, note, pair, row, saveTable, section, stateOf, table } from "./dom.js";
import { count, counted, hardware, moment, percent, seconds, someOf } from "./formats.js";
import { actionButton, field, problemBox } from "./forms.js";
import { layerPicture } from "./layers.js";
import { keepFresh, update } from "./live.js";

const isActive = (job) => job.state === "queued" || job.state === "running";

function outcomeOf(line, job) {
  if (line.error) return el("span", { className: "failed" }, line.error);
  if (line.latency_s) return line.disturbed ? "tuned on a busy machine" : "tuned";
  if (line.match) return `not tuned; it has a ${line.match === "exact" ? "stale" : line.match} schedule`;
  return isActive(job) ? "not yet" : "never reached";
}

const columnsFor = (job, summary) => ({
  Workload: (line) => [
    line.id ? link(`schedules/${line.id}`, line.name, { alias: line.alias }) : line.name,
    line.names.length > 1 && note(`also ${someOf(line.names.slice(1))}`),
  ],
  ">Count": (line) => count(line.count),
  ">Latency": (line) => seconds(line.latency_s),
  ">Total": (line) => seconds(line.total_s),
  [summary.partial ? ">Share of those measured" : ">Share"]: (line) => percent(line.share),
  Result: (line) => outcomeOf(line, job),
});

function factsOf(job, { rows, total_s: total, partial }) {
  const { seconds: mostSeconds, trials: mostTrials } = job.budget;
  const measured = rows.filter((line) => line.latency_s).length;
  const covered = partial ? `, for only ${count(measured)} of ${counted(rows.length, "workload")}` : "";
  return facts({
    State: stateOf(job),
    "Waiting for": job.waiting_for,
    Error: job.error,
    Target: hardware(job.target),
    Spent: `${job.spent_s.toFixed(1)} s${mostSeconds ? ` of ${mostSeconds}` : ""}`,
    Trials: `${count(job.trials)}${mostTrials ? ` of ${count(mostTrials)}` : ""}`,
    [partial ? "Partial latency" : "Total latency"]: total ? seconds(total) + covered : null,
    Submitted: moment(job.created_at),
  });
}

export async function jobPage({ signal, id }) {
  const [about, curveBox, scatterBox, layersBox, tableBox] = Array.from({ length: 5 }, () => el("div"));
  const problem = problemBox();
  const chosen = el("select");
  const cancel = actionButton("Cancel, and keep the best so far", () => post(`jobs/${id}/cancel`));
  const choice = field("Workload", chosen);
  const layers = section("Where the time goes", layersBox);
  let [curves, lastEvent] = [{}, 0]; // by each workload's position
  let isPinned = false; // until the user picks a workload, the curve follows the one being tuned
  let job, summary;
  let isOver = false; // the round that first sees the end may have read the rest just before it

  const curveOf = (line) => curves[line.positions[0]] ?? [];

  const load = () =>
    Promise.all([get(`jobs/${id}`), get(`jobs/${id}/summary`), get(`jobs/${id}/charts`, { after: lastEvent })]);

  function drawCurve() {
    const line = summary.rows.find((one) => String(one.positions[0]) === chosen.value);
    update(curveBox, searchCurve(line ? curveOf(line) : [], job.spent_s, line?.latency_s));
  }

  function drawChoice() {
    const lines = summary.rows.filter((line) => curveOf(line).length);
    const kept = chosen.value;
    update(chosen, lines.map(({ name, positions: [value] }) => el("option", { value, dataset: { key: value } }, name)));
    const latest = lines.toSorted((a, b) => curveOf(b).at(-1)[0] - curveOf(a).at(-1)[0])[0];
    chosen.value = isPinned || document.activeElement === chosen ? kept : latest?.positions[0];
    choice.hidden = lines.length < 2;
  }

  function draw([status, totals, charts]) {
    isOver = Boolean(job) && !isActive(job);
    [job, summary] = [status, totals];
    if (!lastEvent) curves = {};
    for (const [position, points] of Object.entries(charts.curves)) {
      curves[position] = (curves[position] ?? []).concat(points);
    }
    lastEvent = charts.last_event;
    cancel.hidden = !isActive(job);
    layers.hidden = summary.rows.length < 2;
    update(about, factsOf(job, summary));
    update(tableBox, table(columnsFor(job, summary), summary.rows, (line) => line.positions[0]));
    update(scatterBox, predictedAgainstMeasured(charts));
    update(layersBox, layerPicture(summary.rows, curveOf));
    drawChoice();
    drawCurve();
  }

  chosen.onchange = () => ((isPinned = true), drawCurve());
  draw(await load());
  keepFresh({ signal, problem, load, draw, pauseMs: 1000, isOver: () => isOver });
  const download = async () => saveTable(job.name, await getText(`jobs/${id}/summary`, { format: "csv" }));
  return [
    el("div", { className: "title" }, heading(job.name), cancel),
    el("section", {}, about, problem),
    layers,
    pair(section("Latency against time", choice, curveBox), section("Predicted against measured", scatterBox)),
    section("Results", row(actionButton("Download CSV", download)), tableBox),
  ];
}
