// The model that predicted, and how its outputs are spread.

import { el } from "./dom.js";
import { count, percent, plural } from "./format.js";
import { address, alert, facts, section, table } from "./parts.js";
import { shares, spread } from "./spread.js";

const CAPTIONS = { highest: "by the class with the highest score", ids: "by the class of that id" };

export function model({ model: found, unseen = [], rows }) {
  if (!found) return null;
  const { dag, task, run, map_index: index } = found.by;
  const odd = unseen.map((column) => [column.name, count(column.rows), percent(column.rows / rows.out)]);
  return section(
    "Model",
    address("Weights", found.uri),
    facts([
      ["Asset", found.asset],
      ["Trained by", dag && `${dag}.${task}${index >= 0 ? ` [${index}]` : ""}`],
      ["Run", run],
      ["Saved", found.saved_at?.replace("T", " ").replace("+00:00", " UTC")],
    ]),
    odd.length > 0 && table(["Column", "Rows with a value that the model has not seen", "Share"], odd),
  );
}

export function outputs({ outputs: list, non_finite: nonFinite }) {
  const warn = ({ name, rows }) => alert("warning", `${name} is not finite in ${plural(rows, "row")}.`);
  if (!list.length) return nonFinite.map(warn);
  return section("Spread of the predictions", nonFinite.map(warn), el("div.charts", list.map(output)));
}

function output(found) {
  const caption = CAPTIONS[found.of] && el("p.muted", CAPTIONS[found.of]);
  return el("figure.chart.output", el("h3", found.name), caption, picture(found));
}

function picture({ name, spread: numbers, classes, count: total, class_count: kinds }) {
  if (numbers) return spread(numbers, name);
  if (!classes) return el("p.muted", "Its values are neither numbers nor classes.");
  const line = (one) => ({ label: one.name, text: `${count(one.count)} (${percent(one.count / total)})`, share: one.count / total });
  const rest = { name: `${count(kinds - classes.length)} more`, count: classes.reduce((left, one) => left - one.count, total) };
  return shares([...classes, ...(rest.count ? [rest] : [])].map(line));
}
