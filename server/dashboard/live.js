// Refreshes a page while someone is using it. Elements are changed in place, so no focus or click is lost.

import { present } from "./dom.js";
import { showProblem } from "./forms.js";

// Nothing may move between the press and the release of a click.
let isPressed = false;
addEventListener("pointerdown", () => (isPressed = true), true);
for (const kind of ["pointerup", "pointercancel", "blur"]) addEventListener(kind, () => (isPressed = false));

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

/** Makes the children of `parent` look like these, and keeps each that has a match by its tag and key. */
export function update(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const spare = Map.groupBy(parent.childNodes, identity);
  const nodes = wanted.map((fresh) => {
    const old = spare.get(identity(fresh))?.shift();
    return old ? changedTo(old, fresh) : fresh;
  });
  for (const old of [...spare.values()].flat()) old.remove();
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function changedTo(old, fresh) {
  if (!(old instanceof Element)) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value; // the page's security policy refuses the attribute
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  Object.assign(old, { onclick: fresh.onclick, onchange: fresh.onchange });
  if (old.type === "checkbox") old.checked = fresh.checked;
  update(old, [...fresh.childNodes]);
  return old;
}

/**
 * Calls `load` and then `draw` with its result, over and over, until the page is left or it `isOver`.
 * A failure shows in the box `problem` until a later round succeeds.
 */
export async function keepFresh({ signal, problem, load, draw, pauseMs = 2000, isOver = () => false }) {
  while (!isOver()) {
    await pause(pauseMs);
    if (signal.aborted) return;
    if (document.hidden) continue;
    try {
      const loaded = await load();
      while (isPressed && !signal.aborted) await pause(50);
      draw(loaded);
      showProblem(problem, null);
    } catch (error) {
      showProblem(problem, error);
    }
  }
}
