// The pieces that every view is built from.

import { el, styled } from "./dom.js";
import { count } from "./format.js";

const SHORT_CELL = 16;
// What differs between two tries that fail alike: the rank that was first, and the try's own folders.
const OF_ONE_TRY = /^Rank \d+ on \S+|\d{8}T\d{6}-\w{8}|\btry-\d+/g;

export const section = (title, ...content) => el("section", el("h2", title), content);

export const alert = (tone, ...content) => el(`div.alert.${tone}`, content);

/** `pairs` are [label, text]; one without text is left out. */
export const stats = (pairs) => labelled("dl.stats", pairs);

/** As `stats`, in running text. */
export const facts = (pairs) => labelled("dl.facts", pairs);

function labelled(selector, pairs) {
  return el(selector, pairs.map(([label, text]) => (text ? el("div", el("dt", label), el("dd", text)) : null)));
}

/** With no share, it only shows that work goes on. */
export function progressBar(share, state) {
  const done = share == null ? el("div.endless") : styled(el("div"), { width: `${100 * share}%` });
  const bar = el(`div.progress.${state}`, done);
  bar.role = "progressbar";
  if (share != null) bar.ariaValueNow = Math.round(100 * share);
  return bar;
}

/** `total` is the number of rows before the report was cut to size. */
export function table(headings, rows, total = rows.length) {
  const head = el("tr", headings.map((heading) => el("th", heading)));
  // A size, a date or a time reads as one word.
  const cell = (content) => el(typeof content === "string" && content.length <= SHORT_CELL ? "td.short" : "td", content);
  const body = rows.map((cells) => el("tr", cells.map(cell)));
  return [
    el("div.table", el("table", el("thead", head), el("tbody", body))),
    total > rows.length && el("p.muted", `And ${count(total - rows.length)} more.`),
  ];
}

export function address(label, uri) {
  return uri ? el("div.address", el("span.muted", label), el("code", uri), copyButton(uri)) : null;
}

/** Browsers offer the clipboard only on a secure page. */
export function copyButton(text, label = "Copy") {
  const button = el("button", label);
  button.title = text;
  button.onclick = () => navigator.clipboard.writeText(text).then(() => (button.textContent = "Copied"));
  return navigator.clipboard ? button : null;
}

/** `list` has the first failure and the latest. One that only came again is shown once. */
export function failures(list, state) {
  const [first, latest] = list;
  if (latest && isSameFailure(first, latest)) {
    const again = latest.try === first.try ? ", more than once" : ` and again in try ${latest.try}`;
    return [failure(`Failure, in try ${first.try}${again}`, latest, state)];
  }
  const which = latest ? ["First failure", "Latest failure"] : ["Failure"];
  return list.map((one, index) => failure(`${which[index]}, in try ${one.try}`, one, state));
}

/** A restart within a try has no type of its own. */
function isSameFailure(first, latest) {
  const gist = ({ summary }) => summary.replace(OF_ONE_TRY, "");
  return gist(first) === gist(latest) && (first.type === latest.type || [first.type, latest.type].includes("Restart"));
}

function failure(heading, { type, summary, details }, state) {
  const more = el("details", el("summary", "Details"), el("pre", details));
  more.open = state === "failed";
  return alert(state === "failed" ? "error" : "quiet", el("strong", `${heading}: ${type}`), el("p", summary), details ? more : null);
}
