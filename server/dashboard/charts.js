// The dashboard's charts, each with the note that says how to read it.

import { note } from "./dom.js";
import { count, flops, percent, plain, seconds } from "./formats.js";
import { plot } from "./plot.js";

const ROOF_SPAN = 8; // the roof is drawn so many times to each side of the kernel and of the ridge

/** Turns points into stairs, on which each value holds until the next. */
const stairs = (points) => points.flatMap((point, n) => (n ? [[point[0], points[n - 1][1]], point] : [point]));

/** `points` are the seconds spent with the search's best from then on, and `winner` is the stored latency. */
export function searchCurve(points, spent, winner) {
  if (!points.length) return note("Nothing has been measured yet.");
  const axes = { x: { label: "seconds spent", show: plain }, y: { label: "best so far", show: seconds } };
  const end = [Math.max(spent, points.at(-1)[0]), points.at(-1)[1]];
  const mark = winner && { at: [end[0], winner], label: `winner: ${seconds(winner)}` };
  return [
    plot("Latency against time", { ...axes, lines: { line: stairs([...points, end]) }, dots: points, mark }),
    winner && note(
      `The line is the least of many quick timings. It ends at ${seconds(end[1])}. ` +
      `The winner was timed again with care, and ${seconds(winner)} is what is stored.`,
    ),
  ];
}

export function predictedAgainstMeasured({ pairs, sampled, trials }) {
  if (!pairs.length) return note("No trial has both figures yet.");
  const ends = [Math.min(...pairs.flat()), Math.max(...pairs.flat())];
  const axis = (label) => ({ label, show: seconds, isLog: true });
  const axes = { x: axis("predicted, before it was measured"), y: axis("measured") };
  const share = sampled < trials ? ` These are ${count(sampled)} of the ${count(trials)} trials, evenly spread.` : "";
  return [
    plot("Predicted against measured", { ...axes, dots: pairs, lines: { guide: ends.map((end) => [end, end]) } }),
    note(`Each dot is a trial. One on the line was predicted exactly.${share}`),
  ];
}

/** Draws the very roof that the explanation's share is of, so memory is no part of it for cached tensors. */
export function roofline({ roofline: roof, latency_s: latency, flops: done, tensor_bytes: size, figures }) {
  if (!roof?.share || !done) return null;
  const intensity = done / size;
  const ridge = roof.fits_in_cache ? intensity : roof.peak_flops / roof.memory_bytes_per_s;
  const limit = (at) => (roof.fits_in_cache ? roof.peak_flops : Math.min(roof.peak_flops, at * roof.memory_bytes_per_s));
  const corners = [Math.min(intensity, ridge) / ROOF_SPAN, ridge, Math.max(intensity, ridge) * ROOF_SPAN];
  const at = [intensity, done / latency];
  return [
    plot("Roofline", {
      x: { label: "operations for each byte of tensors", show: plain, isLog: true },
      y: { label: "operations done, under the measured peaks", show: flops, isLog: !roof.fits_in_cache },
      lines: { guide: corners.map((a) => [a, limit(a)]), gap: [at, [intensity, limit(intensity)]] },
      mark: { at, label: `${percent(roof.share, 0)} of the roof` },
    }),
    note(`The ${figures.roofline.replace(" allows ", " roof allows ")}.`),
  ];
}

export function studyProgress({ sample, records, trials }) {
  if (!records.length) return note("No trial has succeeded yet.");
  const best = records.at(-1);
  return plot("Latency of each trial", {
    x: { label: "trial", show: (tick) => (Number.isInteger(tick) ? count(tick) : "") },
    y: { label: "latency, and the best so far", show: seconds, isLog: true },
    dots: sample,
    lines: { line: stairs([...records, [trials, best[1]]]) },
    mark: { at: best, label: `best: ${seconds(best[1])}` },
  });
}
