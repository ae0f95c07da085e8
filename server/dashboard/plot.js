// Draws a small SVG chart: two axes, lines, dots and one labelled mark.

const [LEFT, RIGHT, TOP, BOTTOM, HEIGHT] = [78, 22, 24, 40, 280];
const [WIDE, NARROW, PHONE_PIXELS] = [520, 330, 600];
const PIXELS_PER_TICK = 70;

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat());
  return element;
}

function linearTicks(low, high, most) {
  const rough = (high - low) / most;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

function logTicks(low, high, most) {
  if (high / low < 5) return linearTicks(low, high, most);
  const powers = Array.from({ length: 30 }, (_, n) => 10 ** (n - 12));
  const within = (factors) =>
    powers.flatMap((power) => factors.map((factor) => factor * power)).filter((v) => v >= low && v <= high);
  const ticks = within([1, 2, 5]).length > most + 1 ? within([1]) : within([1, 2, 5]);
  return ticks.filter((_, n) => n % Math.ceil(ticks.length / (most + 1)) === 0);
}

/** An axis from pixel `from` to pixel `to` that holds all the values. A linear one starts at 0. */
function scale(values, { isLog }, from, to, mostTicks) {
  const most = values.reduce((a, b) => Math.max(a, b));
  const low = isLog ? values.reduce((a, b) => Math.min(a, b)) / 1.15 : 0;
  const high = isLog ? most * 1.15 : most * 1.08 || 1;
  const warp = isLog ? Math.log : (value) => value;
  const place = (value) => from + ((to - from) * (warp(value) - warp(low))) / (warp(high) - warp(low));
  return { place, ticks: (isLog ? logTicks : linearTicks)(low, high, mostTicks) };
}

/**
 * `x` and `y` each have a `label`, a function to `show` a value, and perhaps `isLog`.
 * `lines` maps a CSS class to a line's corners. `mark` is a point `at` which a `label` stands.
 */
export function plot(title, { x, y, lines = {}, dots = [], mark }) {
  const width = innerWidth < PHONE_PIXELS ? NARROW : WIDE;
  const points = [...Object.values(lines).flat(), ...dots, ...(mark ? [mark.at] : [])];
  const across = scale(points.map(([a]) => a), x, LEFT, width - RIGHT, (width - LEFT) / PIXELS_PER_TICK);
  const up = scale(points.map(([, b]) => b), y, HEIGHT - BOTTOM, TOP, 6);
  const placed = ([a, b]) => [across.place(a), up.place(b)];
  const spelled = (point) => placed(point).map((value) => value.toFixed(1)).join(" ");
  const text = (at, height, anchor, words, kind = "") =>
    svg("text", { x: at, y: height, "text-anchor": anchor, class: kind }, words);

  function marked({ at, label }) {
    const [cx, cy] = placed(at);
    const [side, anchor] = cx > (LEFT + width) / 2 ? [-9, "end"] : [9, "start"];
    const height = cy > HEIGHT - BOTTOM - 24 ? cy - 10 : cy + 19;
    return [svg("circle", { class: "mark", cx, cy, r: 5.5 }), text(cx + side, height, anchor, label, "label")];
  }

  return svg("svg", { class: "chart", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": title },
    across.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${across.place(tick)} ${TOP}V${HEIGHT - BOTTOM}` }),
      text(across.place(tick), HEIGHT - BOTTOM + 15, "middle", x.show(tick)),
    ]),
    up.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${LEFT} ${up.place(tick)}H${width - RIGHT}` }),
      text(LEFT - 6, up.place(tick) + 4, "end", tick ? y.show(tick) : "0"),
    ]),
    text((LEFT + width - RIGHT) / 2, HEIGHT - 4, "middle", x.label),
    text(4, 12, "start", y.label),
    svg("path", { class: "dots", d: dots.map((dot) => `M${spelled(dot)}h0`).join("") }),
    Object.entries(lines).map(([kind, line]) => svg("polyline", { class: kind, points: line.map(spelled).join(" ") })),
    mark ? marked(mark) : [],
  );
}
