// The view on a DAG's page: its trainings in a table, the ticked ones' curves, and one metric over the runs.

import { fetchListedReport } from "./api.js";
import { columnsOf, tabLink } from "./columns.js";
import { ComparedCurves } from "./curves.js";
import { el, Slot } from "./dom.js";
import { count, plural, value } from "./format.js";
import { Ranking } from "./ranking.js";
import { TrainingsTable } from "./table.js";
import { differingSettings, groupsOf, readTrainings, settingText, shortened } from "./trainings.js";
import { Trend } from "./trend.js";

const COLORS = [...Array(8).keys()].map((n) => `--series-${n}`);
const FIRST_TICKS = 4;
const SOURCES = {
  contest: "as in the contest for publishing",
  name: "going by its name",
  guess: "a guess: its name does not tell",
  choice: "as you chose",
};

export class CompareView {
  #listed;
  #trainings;
  #ranking;
  #task = "";
  #ticked = new Map(); // a colour by key
  #hasTicked = false;
  #reports = new Map();

  constructor(root) {
    this.controls = new Slot((...data) => this.#controls(...data), el("div.controls"));
    this.verdict = el("dl.stats");
    this.table = new TrainingsTable((key) => this.#tick(key));
    this.notes = el("p.muted");
    this.trend = new Trend();
    this.curves = new ComparedCurves();
    this.curves.grid.append(this.trend.node);
    root.replaceChildren(this.verdict, this.controls.node, this.table.node, this.notes, this.curves.node);
  }

  show(listed) {
    const isSame = JSON.stringify(listed) === JSON.stringify(this.#listed);
    this.#listed = listed;
    if (isSame) this.#drawCurves(); // for a report that could not be fetched
    else this.#draw();
  }

  repaint() {
    this.trend.repaint();
    this.curves.repaint();
  }

  #draw() {
    const all = readTrainings(this.#listed);
    const tasks = [...new Set(all.map((training) => training.task_id))].sort();
    if (!tasks.includes(this.#task)) this.#task = "";
    const trainings = (this.#trainings = all.filter((training) => !this.#task || training.task_id === this.#task));
    const ranking = (this.#ranking = new Ranking(trainings, this.#listed.contests));
    const { columns, notes } = columnsOf(trainings, ranking);
    this.verdict.replaceChildren(...verdict(trainings, ranking));
    this.controls.show(tasks, this.#task, ranking.names, ranking.metric, ranking.names.length && ranking.direction());
    this.table.show(trainings, columns);
    const cut = this.#listed.is_cut && `Only the latest ${count(all.length)} trainings are compared: this DAG has more.`;
    this.notes.textContent = [cut, ...notes].filter(Boolean).join(" ");
    this.trend.show(trainings, ranking);

    if (!this.#hasTicked) this.#ticked = new Map(firstTicks(trainings, ranking).map(({ key }, n) => [key, COLORS[n]]));
    for (const key of this.#ticked.keys()) if (!trainings.some((one) => one.key === key)) this.#ticked.delete(key);
    this.#drawCurves();
  }

  #controls(tasks, task, metrics, metric, direction) {
    const choose = (...choice) => {
      this.#ranking.choose(...choice);
      this.#draw();
    };
    const showTask = (chosen) => {
      [this.#task, this.#hasTicked] = [chosen, false];
      this.#draw();
    };
    const options = (names) => names.map((name) => [name, shortened(name)]);
    const modes = [["min", "Lower is better"], ["max", "Higher is better"]];
    return [
      tasks.length > 1 && select("Task", [["", "All tasks"], ...options(tasks)], task, showTask),
      metrics.length > 0 && [
        select("Metric", options(metrics), metric, choose),
        select("Which is better", modes, direction.mode, (mode) => choose(metric, mode)),
        el(direction.source === "guess" ? "span.guess" : "span.muted", SOURCES[direction.source]),
      ],
    ];
  }

  #tick(key) {
    const taken = [...this.#ticked.values()];
    if (!this.#ticked.delete(key)) this.#ticked.set(key, COLORS.find((color) => !taken.includes(color)));
    this.#hasTicked = true;
    this.#drawCurves();
  }

  async #drawCurves() {
    const isFull = this.#ticked.size === COLORS.length;
    this.table.showTicks(this.#ticked, isFull);
    const ticked = () => this.#trainings.filter(({ key }) => this.#ticked.has(key));
    await Promise.all(ticked().map((training) => this.#fetch(training)));

    // The ticks may have changed meanwhile.
    const wanted = ticked();
    const label = labeller(wanted, this.#trainings);
    const runs = wanted
      .map((one) => ({ report: this.#reports.get(one.key)?.report, color: this.#ticked.get(one.key), label: label(one) }))
      .filter(({ report }) => report?.curves);
    const hasCurves = this.#trainings.some((training) => training.has_curves);
    const notes = [
      !wanted.length && hasCurves && "Tick rows to draw their curves together.",
      runs.length < wanted.length && "Some of the curves have not been loaded yet.",
      isFull && `At most ${COLORS.length} rows are drawn at once.`,
    ];
    this.curves.node.hidden = this.trend.node.hidden && !hasCurves;
    this.curves.show(runs, notes.filter(Boolean).join(" "));
  }

  /** Once for each time that the training has reported. */
  #fetch(training) {
    const { key, reported } = training;
    if (!this.#reports.has(key)) this.#reports.set(key, {});
    const entry = this.#reports.get(key);
    if (entry.reported !== reported) {
      entry.reported = reported;
      entry.fetched = fetchListedReport(training).then(
        (report) => (entry.report = report),
        () => (entry.reported = null),
      );
    }
    return entry.fetched;
  }
}

/** The latest run's best trials, or else the latest runs; and the best of all. */
function firstTicks(trainings, ranking) {
  const drawable = trainings.filter((training) => training.has_curves);
  const latest = groupsOf(drawable).flatMap((group) => [...new Set([...ranking.ranked(group), ...group])]);
  return [...new Set([...ranking.ranked(drawable).slice(0, 1), ...latest])].slice(0, FIRST_TICKS);
}

/** Names each of `some` by what tells it from the others. */
function labeller(some, all) {
  const names = differingSettings(some);
  const hasTasks = all.some(({ task_id: task }) => task !== all[0].task_id);
  return (training) => {
    const own = names.filter((name) => training.settings?.has(name)).slice(0, 2);
    const settings = own.map((name) => settingText(training, name, names));
    const isTold = own.some((name) => training.settings.get(name) === training.trial);
    return [training.when, hasTasks && training.task_id, !isTold && training.trial, ...settings].filter(Boolean).join(" · ");
  };
}

function verdict(trainings, ranking) {
  const label = labeller(trainings, trainings);
  const stat = (title, figure, detail) => el("div", el("dt", title), el("dd", figure), el("dd.detail", detail));
  const score = (training) => (ranking.last(training) === undefined ? "Not scored" : value(ranking.last(training)));
  const ofOne = (title, training) => training && stat(title, score(training), tabLink(training, label(training)));
  const runs = new Set(trainings.map((training) => training.run_id));
  return [
    stat("Trainings", count(trainings.length), `in ${plural(runs.size, "run")}`),
    ofOne(`Best ${shortened(ranking.metric ?? "")}`, ranking.ranked(trainings)[0]),
    ofOne("Current model", trainings.find((training) => training.publication?.kind === "current")),
  ].filter(Boolean);
}

/** `options` are [value, text]. */
function select(label, options, chosen, onChange) {
  const node = el("select", options.map(([own, text]) => new Option(text, own, false, own === chosen)));
  node.ariaLabel = label;
  node.onchange = () => onChange(node.value);
  return node;
}
