// What the frame holds: a notice, and below it a view or the reason that there is none.

import { el, Slot } from "./dom.js";
import { alert } from "./parts.js";

/** How long to wait before asking again. */
export const [LIVE_MS, IDLE_MS] = [2000, 15_000];
export const notice = new Slot((text) => text && alert("quiet", text), document.getElementById("notices"));

const root = document.getElementById("report");
let view;

/** The one that is shown already, if it is of this class. */
export function viewOf(View) {
  if (!(view instanceof View)) view = new View(root);
  return view;
}

export function repaint() {
  view?.repaint();
}

export function showEmpty(title, text) {
  view = null;
  notice.show(null);
  root.replaceChildren(el("div.empty", el("h2", title), el("p", text)));
}
