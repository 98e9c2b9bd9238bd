// The columns of the comparison. Each has an `id`, a `title`, a `cell` for a training, and the `value` that it sorts by.

import { tabPath } from "./api.js";
import { el } from "./dom.js";
import { count, duration, plural, sum, value } from "./format.js";
import { dataOf, differingSettings, groupsOf, settingLabel, shortened } from "./trainings.js";

const MOST_METRICS = 6;
const MOST_SETTINGS = 20;
const STATES = { success: "Done", running: "Running", failed: "Failed", stopped: "Stopped" };
const PUBLICATIONS = { current: "Current", published: "Yes", earlier: "Earlier", rejected: "Rejected" };

const titled = (node, title) => Object.assign(node, { title: title ?? "" });

export const badge = (kind, text, title) => titled(el(`span.badge.${kind}`, text), title);

/** What tells most comes first, since a narrow frame shows only a few. Also gives a note on what is left out. */
export function columnsOf(trainings, ranking) {
  const any = (has) => trainings.some(has);
  const settings = differingSettings(trainings);
  const others = ranking.names.filter((name) => name !== ranking.metric);
  const columns = [
    runColumn(),
    any(({ task_id: task }) => task !== trainings[0].task_id) && text("task", "Task", (training) => training.task_id),
    any(({ state }) => state !== "success") && stateColumn(),
    ranking.metric !== undefined && metricColumns(ranking.metric, trainings, ranking, bestBadges(trainings, ranking)),
    any(({ publication }) => publication) && publishedColumn(),
    settings.slice(0, MOST_SETTINGS).map((name) => settingColumn(name, settings)),
    others.slice(0, MOST_METRICS - 1).map((name) => metricColumns(name, trainings, ranking)),
    any(({ seconds }) => seconds) && timeColumn(),
    any(({ datasets }) => datasets.length) && datasetColumn(),
    any(({ parent }) => parent) && parentColumn(trainings),
  ];
  const notes = [
    new Set(ranking.ranked(trainings).map(dataOf)).size > 1 && "These trainings had different data, so a better value may come from easier rows.",
    settings.length > MOST_SETTINGS && `Only the first ${MOST_SETTINGS} of ${count(settings.length)} settings that differ are shown.`,
    others.length >= MOST_METRICS && `Only ${MOST_METRICS} of ${count(ranking.names.length)} metrics are shown: choose another above.`,
  ];
  return { columns: columns.flat(2).filter(Boolean), notes };
}

export function tabLink(training, ...content) {
  const link = titled(Object.assign(el("a", content), { href: tabPath(training), target: "_top" }), training.run_id);
  link.onclick = (event) => {
    if (parent === window || event.ctrlKey || event.metaKey || event.shiftKey) return;
    // Airflow's frame has no links to the page around it, whose router follows its history.
    event.preventDefault();
    parent.history.pushState(null, "", link.href);
    parent.dispatchEvent(new parent.PopStateEvent("popstate"));
  };
  return link;
}

function runColumn() {
  const trial = (training) => training.trial && el("span.trial", ` · ${shortened(training.trial, 24)}`);
  const cell = (training) => tabLink(training, el("span", training.when), trial(training));
  return { id: "run", title: "Run", value: (training) => training.time, cell, isDescending: true };
}

function text(id, title, valueOf) {
  const cell = (training) => valueOf(training) != null && titled(el("span", shortened(valueOf(training))), valueOf(training));
  return { id, title, value: valueOf, cell };
}

function settingColumn(name, names) {
  const column = text(`setting ${name}`, settingLabel(name, names), ({ settings }) => settings?.get(name));
  const unknown = () => titled(el("span.muted", "?"), "This training's report has no settings");
  const sortable = (given) => (given?.trim() && Number.isFinite(Number(given)) ? Number(given) : given);
  return {
    ...column,
    value: (training) => sortable(column.value(training)),
    cell: (training) => (training.settings ? column.cell(training) : unknown()),
  };
}

/** The last value, and the best one where that says more. */
function metricColumns(name, trainings, ranking, badges) {
  const { mode, source } = ranking.direction(name);
  const [last, peak] = [(training) => ranking.last(training, name), (training) => ranking.peak(training, name)];
  const column = (part, valueOf, marks) => ({
    id: `${valueOf === last ? "last" : "peak"} ${name}`,
    title: name,
    part,
    isDescending: mode === "max",
    value: valueOf,
    cell: (training) => [valueOf(training) !== undefined && value(valueOf(training)), marks?.get(training)?.()],
  });
  const saysMore = trainings.some((training) => peak(training) != null && peak(training) !== last(training));
  const hasPeak = saysMore && (badges || source !== "guess");
  const isLogged = trainings.some((training) => peak(training) !== undefined); // rather than a contest's score
  return [column(isLogged && "last", last, badges), hasPeak && column(mode === "min" ? "lowest" : "highest", peak)];
}

function bestBadges(trainings, ranking) {
  const badges = new Map();
  // Trials that still run, or have no such value, have not been beaten.
  for (const trials of groupsOf(trainings).map((group) => ranking.ranked(group)).filter(({ length }) => length > 1)) {
    badges.set(trials[0], () => badge("sweep", `Best of ${count(trials.length)}`, "The best finished trial of its run"));
  }
  const all = ranking.ranked(trainings);
  if (all.length > 1) badges.set(all[0], () => badge("best", "Best", "The best of all finished rows"));
  return badges;
}

function stateColumn() {
  const cell = ({ state }) => (state === "success" ? el("span.muted", STATES[state]) : badge(state, STATES[state]));
  return { id: "state", title: "State", value: ({ state }) => STATES[state], cell };
}

function publishedColumn() {
  return {
    id: "published",
    title: "Published",
    value: ({ publication }) => publication && Object.keys(PUBLICATIONS).indexOf(publication.kind),
    cell: ({ publication: own }) => own && badge(own.kind, PUBLICATIONS[own.kind], own.note),
  };
}

function timeColumn() {
  const seconds = (training) => training.seconds || null;
  return { id: "time", title: "Time", value: seconds, cell: (training) => seconds(training) && duration(training.seconds) };
}

function datasetColumn() {
  const name = (dataset) => dataset.fingerprint?.slice(0, 6) ?? shortened(dataset.uri, 24);
  const one = (dataset) => {
    const rows = sum(dataset.rows) > 0 && el("span.muted", ` ${plural(sum(dataset.rows), "row")}`);
    return titled(el("div", dataset.name && `${dataset.name} `, el("code", name(dataset)), rows), dataset.uri);
  };
  const order = ({ datasets }) => datasets.map((dataset) => `${sum(dataset.rows)} ${name(dataset)}`).join() || null;
  return { id: "dataset", title: "Dataset", value: order, cell: ({ datasets }) => datasets.map(one) };
}

function parentColumn(trainings) {
  const byModel = new Map(trainings.map((training) => [training.model, training]));
  const cell = ({ parent: uri }) => {
    const source = uri && byModel.get(uri);
    return source ? tabLink(source, source.when) : uri && titled(el("span.muted", "Another model"), uri);
  };
  return { id: "parent", title: "Started from", value: ({ parent: uri }) => uri && (byModel.get(uri)?.time ?? uri), cell };
}
