import { el, Slot } from "./dom.js";
import { count, value } from "./format.js";
import { address, alert, failures, progressBar, section, stats } from "./parts.js";
import { shares } from "./spread.js";

export class ContestView {
  constructor(root) {
    this.slot = new Slot(draw);
    root.replaceChildren(this.slot.node);
  }

  show({ time, ...report }, state) {
    this.slot.show(report, state);
  }

  repaint() {}
}

function draw({ contest, asset, failures: failed }, state) {
  if (!contest) {
    const waiting = state === "running" && [stats([["Stage", "Comparing the models"]]), progressBar(null, state)];
    return [waiting, failures(failed, state)];
  }
  // A task may fail after its model has won, and then sends no event.
  const won = { success: "Published", running: "Publishing", failed: "Not published" }[state];
  const score = (number) => number != null && value(number, 6);
  const verdict = contest.published ? won : "Not published";
  return [
    stats([
      ["Verdict", verdict],
      ["Asset", asset],
      ["Metric", `${contest.metric}, ${contest.mode === "max" ? "higher" : "lower"} is better`],
    ]),
    contest.reason && alert("warning", `${contest.published ? `${won}, with force set` : verdict}: ${contest.reason}`),
    failures(failed, state),
    (contest.score ?? contest.current_score) != null && section("Contest", scores(contest, score), el("p", outcome(contest))),
    address("New model", contest.model_uri),
    address("Current model", contest.current_model_uri),
    address("Scored on", contest.dataset),
  ];
}

function scores({ score: own, current_score: current, floor, published }, score) {
  const lines = [
    { label: "New model", number: own, tone: published ? "added" : "removed" },
    current != null && { label: "Current model", number: current },
    floor != null && { label: "Floor", number: floor, tone: "limit" },
  ].filter(Boolean);
  const numbers = lines.map(({ number }) => number ?? 0);
  const [low, high] = [Math.min(0, ...numbers), Math.max(0, ...numbers)];
  const bar = (number) => ({ start: (Math.min(0, number) - low) / (high - low), share: Math.abs(number) / (high - low) });
  return shares(lines.map((line) => ({ ...line, text: score(line.number) || "not finite", ...bar(line.number ?? 0) })));
}

function outcome({ score, current_score: current, current_model_uri: rival, mode, margin, rows, split }) {
  const how = rows ? `Scored on ${count(rows)} rows of the split ${split}.` : "These are the values that the trainings logged.";
  if (current == null) return `${how} ${rival ? "The current model has no score." : "There was no model to beat."}`;
  if (score == null) return how;
  const lead = mode === "max" ? score - current : current - score;
  const gap = lead === 0 ? "scores the same" : `is ${lead > 0 ? "better" : "worse"} by ${value(Math.abs(lead))}`;
  return `${how} The new model ${gap}${margin > 0 ? `, and must be better by over ${value(margin)}` : ""}.`;
}
