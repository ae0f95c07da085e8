// The picture of where a model's time goes, layer by layer, before and after tuning.

import { bar, el, note } from "./dom.js";
import { counted, plain, seconds } from "./formats.js";

const LAYERS_SHOWN = 40;

const sum = (values) => values.reduce((a, b) => a + b, 0);

/** `rows` are those of a job's summary, and `curveOf` gives a row's best latency over time. */
export function layerPicture(rows, curveOf) {
  const layers = rows
    .filter((row) => row.latency_s && curveOf(row).length)
    .map((row) => ({ row, before: curveOf(row)[0][1] * row.count, after: row.total_s }));
  if (!layers.length) return note("No layer has been measured yet.");
  const [before, after] = ["before", "after"].map((when) => sum(layers.map((layer) => layer[when])));
  const longer = (layer) => Math.max(layer.before, layer.after);
  const heaviest = layers.toSorted((a, b) => longer(b) - longer(a)).slice(0, LAYERS_SHOWN);
  const drawn = (layer) =>
    el("li", { dataset: { key: layer.row.positions[0] } },
      el("span", {}, layer.row.name, layer.row.count > 1 && ` ×${layer.row.count}`),
      el("div", {}, ["before", "after"].map((when) =>
        bar(layer[when] / longer(heaviest[0]), `${seconds(layer[when])} ${when}`, when))),
    );
  const covered = layers.length < rows.length ? `For only ${layers.length} of ${rows.length} layers: ` : "";
  return [
    el("p", {}, `${covered}${seconds(before)} before, ${seconds(after)} after, ${plain(before / after)} times as fast.`),
    el("ol", { className: "bars layers", ariaLabel: "Time of each layer" }, layers.filter((l) => heaviest.includes(l)).map(drawn)),
    note(
      layers.length > LAYERS_SHOWN && `These are the ${LAYERS_SHOWN} heaviest of ${counted(layers.length, "layer")}. `,
      "Before is what a lookup gave: the stored result, or else the cost model's choice, which the job times first. " +
      "That is one quick timing, so a small difference is noise. Each layer is timed alone.",
    ),
  ];
}
