// The listed trainings as the views need them, and what differs between them.

import { formatFor } from "./dates.js";
import { scoreName } from "./ranking.js";
import { isCutShort } from "./states.js";

const STRATEGY = "torchrun.strategy";

export const keyOf = ({ run_id: run, task_id: task, map_index: index }) => JSON.stringify([run, task, index]);

/** From the reply of our route, the latest first. */
export function readTrainings({ trainings, contests, publications }) {
  const dateOf = formatFor(trainings.map(({ date }) => Date.parse(date)));
  // A script that saves no model is known by its run folder.
  const byModel = (list) => Map.groupBy(list.filter((one) => one.model ?? one.uri), (one) => one.model ?? one.uri);
  const [judged, sent] = [byModel(contests), byModel(publications ?? [])];
  const read = trainings.map(({ report, ...listed }) => {
    const [model, time] = [report.model ?? report.uri, Date.parse(listed.date)];
    const own = judged.get(model) ?? [];
    const scores = own.filter((one) => one.is_scored).map((one) => ({ name: scoreName(one), last: one.score }));
    return {
      ...report,
      ...listed,
      key: keyOf(listed),
      time,
      when: dateOf(time),
      trial: listed.map_index < 0 ? null : (listed.label ?? `#${listed.map_index}`),
      reported: report.time,
      state: stateOf(listed.instance, report),
      settings: report.settings && Object.keys(report.settings).length ? new Map(Object.entries(report.settings)) : null,
      metrics: new Map([...report.metrics, ...scores].map((metric) => [metric.name, metric])),
      publication: publicationOf(sent.get(model) ?? [], own, publications !== null),
    };
  });
  return read.sort((one, other) => other.time - one.time);
}

/** Marking a task as success does not finish its training. */
function stateOf(instance, report) {
  const wasMarked = report.state === "failed" && instance.state === "success";
  return wasMarked || isCutShort(instance, report) ? "stopped" : report.state;
}

function publicationOf(sent, contests, mayReadAssets) {
  // A training's own outlets send every model, which must not hide that it lost.
  const hasLost = contests.length > 0 && contests.every((contest) => contest.asset && !contest.has_won);
  const events = hasLost ? sent.filter(({ asset }) => contests.some((contest) => contest.asset === asset)) : sent;
  const assets = (list) => [...new Set(list.map((event) => event.asset))].join(", ");
  const current = events.filter((event) => event.is_current);
  if (current.length) return { kind: "current", note: `The current model of ${assets(current)}` };
  if (events.length) return { kind: "earlier", note: `Published to ${assets(events)}, which has a later model now` };
  if (contests.some((contest) => contest.is_published)) {
    const why = mayReadAssets ? "Airflow has no event of it" : "you may not read assets";
    return { kind: "published", note: `Whether it is still current is not known: ${why}` };
  }
  const lost = contests.find((contest) => !contest.has_won);
  return lost ? { kind: "rejected", note: lost.reason } : null;
}

/** The trainings of one task in one DAG run: a sweep's trials, or just one. */
export function groupsOf(trainings) {
  return [...Map.groupBy(trainings, ({ run_id: run, task_id: task }) => JSON.stringify([run, task])).values()];
}

/** The names of the settings that differ, the user's before ours. Trainings whose settings are unknown have no say. */
export function differingSettings(trainings) {
  const known = trainings.filter((training) => training.settings);
  const names = [...new Set(known.flatMap(({ settings }) => [...settings.keys()]))];
  const differing = names.filter((name) => {
    // Nor has a task that never takes the setting.
    const tasks = new Set(known.filter(({ settings }) => settings.has(name)).map((training) => training.task_id));
    const texts = new Set(known.filter(({ task_id: task }) => tasks.has(task)).map(({ settings }) => settings.get(name)));
    // A script's own strategy is known only once its ranks have reported.
    if (name === STRATEGY) texts.delete(undefined);
    return texts.size > 1;
  });
  // A DAG's list of values to try says nothing that each trial's own value does not.
  const isSweptOver = (list, own) =>
    known.every(({ settings, trial }) => trial && itemsOf(settings.get(list)).includes(settings.get(own)));
  return differing
    .filter((name) => !(name.startsWith("params.") && names.some((own) => isSweptOver(name, own))))
    .sort((one, other) => one.startsWith("torchrun.") - other.startsWith("torchrun."));
}

function itemsOf(text) {
  return /^\[(.*)\]$/.exec(text ?? "")?.[1].split(", ") ?? [];
}

/** Without its prefix, unless another of `names` would then read the same. */
export function settingLabel(name, names) {
  const bare = (full) => full.replace(/^(torchrun|params)\./, "");
  return names.some((other) => other !== name && bare(other) === bare(name)) ? name : bare(name);
}

export function shortened(text, most = 40) {
  return text.length <= most ? text : `${text.slice(0, most / 2 - 1)}…${text.slice(-most / 2)}`;
}

/** As "learning_rate 0.01". */
export function settingText(training, name, names) {
  return `${settingLabel(name, names)} ${shortened(training.settings?.get(name) ?? "not set")}`;
}

/** Equal for trainings on the same rows. */
export function dataOf({ datasets }) {
  return datasets.map((dataset) => dataset.fingerprint ?? dataset.uri).join();
}
