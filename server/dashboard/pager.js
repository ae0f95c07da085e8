// A table of one page of a list, with buttons to the other pages.

import { get } from "./api.js";
import { button, el, note, row, table } from "./dom.js";
import { problemBox, showProblem } from "./forms.js";
import { keepFresh, update } from "./live.js";
import { memory } from "./navigation.js";

const PAGE_ROWS = 25;

/** `filters` gives the further fields of the query. Back returns to the page that was shown. */
export async function pager({ path, columns, keyOf, whenEmpty, filters = () => ({}) }) {
  const [kept, box, problem] = [memory(), el("div"), problemBox()];
  let requests = 0;
  let page;

  async function load(cursors = kept.cursors ?? []) {
    const request = ++requests;
    return { request, cursors, page: await get(path, { ...filters(), limit: PAGE_ROWS, cursor: cursors.at(-1) }) };
  }

  function draw(loaded) {
    if (loaded) {
      if (loaded.request !== requests) return; // a later one has overtaken it
      [kept.cursors, page] = [loaded.cursors, loaded.page];
    }
    const { cursors } = kept;
    // A button that leads nowhere stays in the page, so that it keeps the focus.
    const turn = (text, to) =>
      button(text, () => to && show(to).catch((error) => showProblem(problem, error)), { ariaDisabled: !to });
    const buttons = row(
      turn("Newer", cursors.length > 0 && cursors.slice(0, -1)),
      el("span", { className: "note" }, `Page ${cursors.length + 1}`),
      turn("Older", page.next_cursor && [...cursors, page.next_cursor]),
    );
    const isPaged = cursors.length > 0 || page.next_cursor;
    update(box, page.items.length ? table(columns, page.items, keyOf) : note(whenEmpty()), isPaged && buttons);
  }

  async function show(cursors) {
    draw(await load(cursors));
    showProblem(problem, null);
  }

  await show();
  return {
    element: el("div", {}, problem, box),
    redraw: () => draw(),
    restart: () => show([]),
    follow: (signal) => keepFresh({ signal, problem, load, draw }),
  };
}
