// Chooses the trainings that are drawn behind a task's curves, and says what each one is.

import { fetchListedReport, fetchTrainings, ownTask } from "./api.js";
import { count, plural, value } from "./format.js";
import { Ranking } from "./ranking.js";
import { dataOf, differingSettings, groupsOf, keyOf, readTrainings, settingText, shortened } from "./trainings.js";

const MOST_RUNS = 3;
const MOST_SETTINGS = 4;
// How many trainings are looked through, of a plain task and of a mapped one.
const [SOME_RUNS, SOME_TRIALS] = [10, 200];

export async function fetchEarlierRuns(instance) {
  const limit = ownTask.map_index < 0 ? SOME_RUNS : SOME_TRIALS;
  const listed = await fetchTrainings({ task_id: ownTask.task_id, until: instance.run_after, limit });
  const chosen = chooseEarlier(listed, keyOf(ownTask));
  const runs = await Promise.all(chosen.map(async (run) => ({ ...run, report: await fetchListedReport(run.training) })));
  return runs.filter(({ report }) => report?.curves);
}

/** One of each DAG run. A map index means nothing from one run to the next, so trials are never matched by it. */
export function chooseEarlier(listed, ownKey) {
  const trainings = readTrainings(listed);
  const own = trainings.find((training) => training.key === ownKey);
  if (!own) return [];
  const ranking = new Ranking(trainings, listed.contests);
  const chosen = groupsOf(trainings.filter((training) => training.time <= own.time))
    .map((group) => pick(group, own, ranking))
    .filter(Boolean);
  return chosen.slice(0, MOST_RUNS).map(({ training, role }) => {
    const facts = [
      role,
      training.state !== "success" && training.state,
      ...differences(training, own),
      ranking.last(training) !== undefined && lastValue(training, own, ranking),
    ];
    const label = training.run_id === own.run_id ? "This sweep" : training.when;
    return { training, key: training.key, label, facts: facts.filter(Boolean) };
  });
}

function pick(group, own, ranking) {
  const others = group.filter((training) => training !== own && training.has_curves && training.fit === own.fit);
  if (group.length === 1) return others[0] && { training: others[0] };
  const varied = differingSettings(group);
  const hasOwnSettings = ({ settings }) => varied.every((name) => settings?.get(name) === own.settings?.get(name));
  const isSame = (training) => (own.label ? training.label === own.label : varied.length && hasOwnSettings(training));
  const same = !group.includes(own) && others.find(isSame);
  if (same) return { training: same, role: `the same trial${own.label ? `, ${shortened(own.label)}` : ""}` };
  const ranked = ranking.ranked(others);
  const [best] = ranked;
  if (!best) return null;
  const which = group.includes(own) ? "best other trial" : `best of ${plural(ranked.length, "trial")}`;
  return { training: best, role: `${which}, by ${ranking.direction().mode === "min" ? "lowest" : "highest"} ${ranking.metric}` };
}

function lastValue(other, own, ranking) {
  const isLogged = ranking.peak(other) !== undefined; // rather than a contest's score
  const here = own.state === "success" && ranking.last(own) !== undefined ? ` (here ${value(ranking.last(own))})` : "";
  return `${isLogged ? "last " : ""}${ranking.metric} ${value(ranking.last(other))}${here}`;
}

function differences(other, own) {
  if (!other.settings || !own.settings) return [other.trial && `trial ${other.trial}`, "settings not recorded"];
  const names = differingSettings([other, own]);
  const setting = (name) => `${settingText(other, name, names)} (here ${shortened(own.settings.get(name) ?? "not set")})`;
  const found = [
    ...names.slice(0, MOST_SETTINGS).map(setting),
    names.length > MOST_SETTINGS && `${count(names.length - MOST_SETTINGS)} more settings`,
    dataOf(other) !== dataOf(own) && "other data",
    other.parent !== own.parent && (other.model && other.model === own.parent ? "this run's parent" : "other parent model"),
  ].filter(Boolean);
  return found.length ? found : ["same settings and data"];
}
