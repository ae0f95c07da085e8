// The list of studies, and the page of one.

import { get, getText } from "./api.js";
import { studyProgress } from "./charts.js";
import { bar, code, el, facts, heading, link, note, pair, saveTable, section, table } from "./dom.js";
import { count, counted, moment, percent, seconds } from "./formats.js";
import { actionButton, problemBox } from "./forms.js";
import { keepFresh, update } from "./live.js";
import { pager } from "./pager.js";

const TRIALS_PER_VALUE = 2; // fewer than this can be fitted by chance
const COLUMNS = {
  Study: ({ key, device }) => link("study", key, { key, device }),
  Device: (study) => study.device,
  ">Trials": (study) => count(study.trials),
  ">Failed": (study) => count(study.failures),
  ">Best": (study) => seconds(study.best_s),
  "Last trial": (study) => moment(study.last_at),
};

export async function studiesPage({ signal }) {
  const whenEmpty = () => "No study has a trial yet. “tilewright study run FILE --server URL” starts one.";
  const keyOf = ({ key, device }) => `${key}\n${device}`;
  const studies = await pager({ path: "studies", columns: COLUMNS, keyOf, whenEmpty });
  studies.follow(signal);
  return [heading("Studies"), el("section", {}, studies.element)];
}

const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const setting = ({ config }) => Object.entries(config).map(([name, value]) => `${name}=${shown(value)}`).join(" ");
const barList = (label, items) =>
  el("ol", { className: "bars", ariaLabel: label }, items.map(([name, drawn]) => el("li", {}, el("span", {}, name), drawn)));

function importance({ parameters, trials, failures, fitted }) {
  const tried = parameters.flatMap(({ values }) => values).length;
  const rest = Math.max(parameters.reduce((left, parameter) => left - parameter.importance, 1), 0);
  const shares = parameters.map(({ name, importance: share }) => [name, bar(share, percent(share, 0))]);
  return [
    barList("Importance", [...shares, ["interactions and noise", bar(rest, percent(rest, 0), "before")]]),
    note(`Each parameter's share of the variation in latency, among ${fitted < trials ? `${count(fitted)} of ` : ""}the trials.`,
      trials - failures < TRIALS_PER_VALUE * tried && " With so few of them, this and the effects below are rough."),
  ];
}

function effectOf({ name, values }, slowest) {
  const described = ({ factor, trials, failures }) =>
    `${factor ? `×${factor.toFixed(2)}, ` : ""}${counted(trials, "trial")}${failures ? `, ${count(failures)} failed` : ""}`;
  const drawn = values.map((one) => [one.value, bar(one.factor / slowest, described(one))]);
  return el("div", { dataset: { key: name } }, el("h3", {}, name), barList(`Effect of ${name}`, drawn));
}

function reportParts(report) {
  const { fastest, failed, parameters } = report;
  const slowest = Math.max(...parameters.flatMap(({ values }) => values.map((one) => one.factor)));
  const trial = { ">Trial": (one) => count(one.number), Setting: setting };
  const keyed = (title, ...children) => el("section", { dataset: { key: title } }, el("h2", {}, title), children);
  return [
    el("section", {}, facts({
      Device: report.device,
      Trials: `${count(report.trials)}${report.failures ? `, of which ${count(report.failures)} failed` : ""}`,
      "Being measured": report.awaited ? count(report.awaited) : null,
      "Best setting": fastest[0] && setting(fastest[0]),
      "Best latency": seconds(fastest[0]?.latency_s),
    })),
    pair(section("Progress", studyProgress(report)), parameters.length > 0 && section("Importance", importance(report))),
    parameters.length > 0 && keyed("Effect of each parameter",
      note("How many times as long a value takes as its parameter's best, with the other parameters allowed for."),
      el("div", { className: "pair effects" }, parameters.map((parameter) => effectOf(parameter, slowest))),
    ),
    fastest.length > 0 && keyed("Fastest trials", table({ ...trial, ">Latency": (one) => seconds(one.latency_s) }, fastest)),
    failed.length > 0 && keyed("Latest failures",
      table({ ...trial, Cause: (one) => one.detail && code(one.detail) }, failed, (one) => one.number),
    ),
  ];
}

export async function studyPage({ signal, fields: { key, device } }) {
  const [box, problem] = [el("div", { className: "stack" }), problemBox()];
  const load = () => get("studies/report", { key, device });
  const draw = (report) => update(box, reportParts(report));
  draw(await load());
  keepFresh({ signal, problem, load, draw });
  const download = async () => saveTable(key, await getText("studies/report", { key, device, format: "csv" }));
  return [el("div", { className: "title" }, heading(key), actionButton("Download CSV", download)), problem, box];
}
