// Small SVG charts.

import { flops, note, seconds } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [520, 300, 82, 22, 22, 40];

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function linearTicks(low, high) {
  const rough = (high - low) / 6;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

function logTicks(low, high) {
  if (high / low < 5) return linearTicks(low, high);
  const factors = high / low < 150 ? [1, 2, 5] : [1];
  const powers = Array.from({ length: 30 }, (_, n) => 10 ** (n - 12));
  return powers.flatMap((power) => factors.map((f) => f * power)).filter((v) => v >= low && v <= high);
}

/** An axis from pixel `from` to pixel `to` that holds all the values. A linear one starts at 0. */
function scale(values, { isLog }, from, to) {
  const most = values.reduce((a, b) => Math.max(a, b));
  const low = isLog ? values.reduce((a, b) => Math.min(a, b)) / 1.15 : 0;
  const high = isLog ? most * 1.15 : most * 1.05 || 1;
  const warp = isLog ? Math.log : (value) => value;
  const place = (value) => from + ((to - from) * (warp(value) - warp(low))) / (warp(high) - warp(low));
  return { place, ticks: (isLog ? logTicks : linearTicks)(low, high) };
}

function chart(title, { x, y, line = [], guide = [], dots = [], radius = 3 }) {
  const points = [...line, ...guide, ...dots];
  const across = scale(points.map((point) => point[0]), x, LEFT, WIDTH - RIGHT);
  const up = scale(points.map((point) => point[1]), y, HEIGHT - BOTTOM, TOP);
  const path = (kind, corners) =>
    svg("polyline", { class: kind, points: corners.map(([a, b]) => `${across.place(a)},${up.place(b)}`).join(" ") });
  const text = (at, height, anchor, words) => svg("text", { x: at, y: height, "text-anchor": anchor }, words);
  return svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    ...across.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${across.place(tick)} ${TOP}V${HEIGHT - BOTTOM}` }),
      text(across.place(tick), HEIGHT - BOTTOM + 15, "middle", x.show(tick)),
    ]),
    ...up.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${LEFT} ${up.place(tick)}H${WIDTH - RIGHT}` }),
      text(LEFT - 6, up.place(tick) + 4, "end", tick ? y.show(tick) : "0"),
    ]),
    text((LEFT + WIDTH) / 2, HEIGHT - 4, "middle", x.label),
    text(LEFT, 12, "start", y.label),
    path("guide", guide),
    path("line", line),
    ...dots.map(([a, b]) => svg("circle", { cx: across.place(a), cy: up.place(b), r: radius })),
  );
}

const plain = (value) => String(Number(value.toPrecision(3)));

/** `points` are the seconds spent, and the latency from then on. */
export function curve(points, label) {
  if (!points.length) return note("Nothing has been measured yet.");
  const line = points.flatMap((point, n) => (n ? [[point[0], points[n - 1][1]], point] : [point]));
  const axes = { x: { label: "seconds spent", show: plain }, y: { label, show: seconds } };
  return chart("Latency against time", { ...axes, line, dots: points.slice(-1) });
}

export function predictedAgainstMeasured(trials) {
  const dots = trials.filter((t) => t.latency_s && t.predicted_s).map((t) => [t.predicted_s, t.latency_s]);
  if (!dots.length) return note("No trial has both figures yet.");
  const ends = [Math.min, Math.max].map((pick) => dots.flat().reduce((a, b) => pick(a, b)));
  const axis = (label) => ({ label, show: seconds, isLog: true });
  const axes = { x: axis("predicted, before it was measured"), y: axis("measured") };
  return chart("Predicted against measured", { ...axes, dots, guide: ends.map((end) => [end, end]) });
}

export function roofline(schedule) {
  const { roofline: roof, latency_s: latency } = schedule;
  if (!roof || !latency || !schedule.flops) return note("There is no roofline for this result.");
  const intensity = schedule.flops / schedule.tensor_bytes;
  const ridge = roof.peak_flops / roof.memory_bytes_per_s;
  const corners = [Math.min(intensity, ridge) / 8, ridge, Math.max(intensity, ridge) * 8];
  return chart("Roofline", {
    x: { label: "operations for each byte of tensors", show: plain, isLog: true },
    y: { label: "speed, under the measured peaks", show: flops, isLog: true },
    guide: corners.map((at) => [at, Math.min(roof.peak_flops, at * roof.memory_bytes_per_s)]),
    dots: [[intensity, schedule.flops / latency]],
    radius: 6,
  });
}
