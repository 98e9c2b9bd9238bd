import { Slot } from "./dom.js";
import { count, value } from "./format.js";
import { address, alert, failures, progressBar, stats } from "./parts.js";

export class ContestView {
  constructor(root) {
    this.slot = new Slot(draw);
    root.replaceChildren(this.slot.node);
  }

  show(report, state) {
    this.slot.show(report.contest, report.failures, state);
  }

  repaint() {}
}

function draw(contest, failed, state) {
  if (!contest) return [state === "running" && progressBar(null, state), failures(failed, state)];
  const score = (number) => number != null && value(number, 6);
  const verdict = contest.published ? "Published" : "Not published";
  return [
    stats([
      ["Verdict", verdict],
      ["Metric", `${contest.metric}, ${contest.mode === "max" ? "higher" : "lower"} is better`],
      ["New model", score(contest.score)],
      ["Current model", score(contest.current_score)],
      ["Floor", score(contest.floor)],
      ["Margin", contest.margin > 0 && value(contest.margin)],
      ["Scored on", contest.rows && `${count(contest.rows)} rows of ${contest.split}`],
    ]),
    contest.reason && alert("warning", `${contest.published ? "Published by force" : verdict}: ${contest.reason}`),
    address("New model", contest.model_uri),
    address("Current model", contest.current_model_uri),
    address("Dataset", contest.dataset),
    failures(failed, state),
  ];
}
