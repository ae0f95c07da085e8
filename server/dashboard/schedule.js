// One stored schedule.

import { get, getAll, getText } from "./api.js";
import { predictedAgainstMeasured, roofline } from "./charts.js";
import { bytes, el, facts, flops, guarded, hardware, percent, save, seconds, section } from "./dom.js";

function exportsOf(schedule) {
  const text = el("pre");
  const download = el("button", { hidden: true }, "Download");
  const show = (format) => guarded(async () => {
    text.textContent = await getText(`schedules/${schedule.id}/export/${format}`);
    const onclick = () => save(`${schedule.id}.${format}`, text.textContent);
    Object.assign(download, { hidden: false, onclick });
  });
  const buttons = schedule.formats.map((format) => el("button", { onclick: show(format) }, format));
  return section("Exports", el("div", { className: "row" }, buttons, download), text);
}

export async function schedulePage(signal, id) {
  const [schedule, trials] = await Promise.all([get(`schedules/${id}`), getAll(`schedules/${id}/trials`, 3000)]);
  const { latency_s: latency, workload } = schedule;
  const inputs = Object.entries(workload.inputs).map(([name, input]) =>
    input.dtype ? `${name}: ${input.dtype}[${input.shape}]` : `${name} = ${input}`);
  const speed = schedule.flops === null ? "" : `, ${flops(schedule.flops / latency)}`;
  return [
    el("section", {},
      el("h1", {}, schedule.name),
      facts({
        Target: hardware(schedule.target),
        Latency: latency ? seconds(latency) + speed : "stale: tune it again",
        "Of the roofline": percent(schedule.roofline?.share),
        "Limited by": `${Object.keys(schedule.estimated.limits)[0]} (estimated)`,
        Memory: `${bytes(schedule.scratch_bytes)} of scratch, ${bytes(schedule.packed_bytes)} packed`,
        Inputs: inputs.join(", "),
        Program: el("pre", {}, workload.loops ?? workload.program.join("\n")),
      }),
    ),
    section("Loop nest", el("pre", {}, schedule.loop_nest)),
    el("div", { className: "pair" },
      section("Roofline", roofline(schedule)),
      section("Predicted against measured", predictedAgainstMeasured(trials)),
    ),
    exportsOf(schedule),
  ];
}
