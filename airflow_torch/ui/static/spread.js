// Small pictures of how rows are spread, over numbers or over names.

import { el, styled } from "./dom.js";
import { value } from "./format.js";

/** Each letter of `bars` is a height, from 0 to z. */
export function spread({ low, high, bars }, name) {
  if (low === high) return el("span.muted", `always ${value(low)}`);
  const digits = value(low) === value(high) ? 7 : 4;
  const ends = [value(low, digits), value(high, digits)];
  const bar = (letter) => styled(el("i"), { height: letter === "0" ? 0 : `max(2px, ${parseInt(letter, 36) / 0.35}%)` });
  const node = el("div.spread", el("div", [...bars].map(bar)), el("div", ends.map((end) => el("span", end))));
  return Object.assign(node, { role: "img", ariaLabel: `The spread of ${name}, from ${ends.join(" to ")}` });
}

/** A line for each of `lines`, whose bar begins at `start` and is `share` of the width long. */
export function shares(lines) {
  const line = ({ label, text, share, start = 0, tone }) => {
    const bar = styled(el("div"), { width: `${100 * share}%`, marginLeft: `min(${100 * start}%, 100% - 2px)` });
    return el(tone ? `div.${tone}` : "div", el("dt", label), el("dd", text), el("dd", share > 0 && bar));
  };
  return el("dl.shares", lines.map(line));
}
