// A grid of charts, with its legend and its filter: of one training, or of several as equals.

import { Chart } from "./chart.js";
import { el, Slot } from "./dom.js";
import { count } from "./format.js";
import { swatch } from "./plot.js";

const MANY_CHARTS = 6;

class ChartGrid {
  #charts = new Map();

  constructor(title, legend) {
    this.filter = Object.assign(el("input"), { type: "search", placeholder: "Filter metrics", hidden: true });
    this.filter.ariaLabel = this.filter.placeholder;
    this.filter.oninput = () => this.#applyFilter();
    this.legend = new Slot(legend);
    this.grid = el("div.charts");
    this.note = el("p.muted");
    this.node = el("section", el("header", el("h2", title), this.filter), this.legend.node, this.grid, this.note);
  }

  /** `draw` is given the chart of each name. */
  showCharts(names, draw) {
    for (const [name, chart] of this.#charts) {
      if (!names.includes(name) && this.#charts.delete(name)) chart.node.remove();
    }
    for (const name of names) {
      if (!this.#charts.has(name)) this.grid.append(this.#charts.set(name, new Chart(name)).get(name).node);
    }
    this.filter.hidden = names.length <= MANY_CHARTS;
    this.#applyFilter();
    this.#charts.forEach(draw);
  }

  repaint() {
    this.#charts.forEach((chart) => chart.rebuild());
  }

  #applyFilter() {
    const wanted = this.filter.hidden ? "" : this.filter.value.toLowerCase();
    this.#charts.forEach((chart, name) => (chart.node.hidden = !name.toLowerCase().includes(wanted)));
  }
}

/** One training's curves, with other trainings behind them: see earlier.js. */
export class Curves extends ChartGrid {
  #hidden = new Set();
  #shown;

  constructor() {
    super("Metrics", (...data) => this.#legend(...data));
  }

  show(report, earlierRuns, isRunning) {
    this.#shown = [report, earlierRuns, isRunning];
    const curves = curvesOf(report);
    const earlier = earlierRuns
      .map((run, index) => ({ ...run, color: `--earlier-${index}`, curves: curvesOf(run.report) }))
      .filter((run) => fitOf(run.report) === fitOf(report))
      .filter((run) => [...curves.keys()].some((name) => run.curves.has(name)));
    const marks = { lastStep: lastStepOf([report]), checkpoints: report.checkpoints, starts: startMarks(report) };
    const visible = earlier.filter((run) => !this.#hidden.has(run.key));
    this.showCharts([...curves.keys()], (chart, name) => chart.show(curves.get(name), named(visible, name), marks));
    const keys = [
      ["band", "Lowest to highest", report.curves.some((curve) => curve.low)],
      ["checkpoint", "Checkpoint", curves.size && marks.checkpoints.length],
      ["resume", "New try or restart", curves.size && marks.starts.length],
      ["gap", "Not finite", report.curves.some((curve) => curve.gaps || curve.mean.includes(null))],
    ].filter((key) => key[2]);
    this.legend.show(keys, earlier.map(({ key, label, facts, color }) => ({ key, label, facts, color })));
    this.note.textContent = note(curves.size, report.metric_count, isRunning);
  }

  #legend(keys, runs) {
    const toggles = runs.map(({ key, label, facts, color }) => {
      const box = Object.assign(el("input"), { type: "checkbox", checked: !this.#hidden.has(key) });
      box.onchange = () => {
        this.#hidden[box.checked ? "delete" : "add"](key);
        this.show(...this.#shown);
      };
      return el("label", box, swatch(color), el("span", el("strong", label), facts.map((fact) => ` · ${fact}`)));
    });
    const own = runs.length > 0 && el("span", swatch("--line"), "This run");
    return [
      el("div.legend", own, keys.map(([kind, text]) => el("span", el(`i.swatch.${kind}`), text))),
      el("div.legend.runs", toggles),
    ];
  }
}

/** The curves of the comparison's ticked rows. */
export class ComparedCurves extends ChartGrid {
  constructor() {
    const entry = ({ color, label }) => el("span", swatch(color), label);
    super("Metrics", (runs) => runs.length > 0 && el("div.legend", el("span", "Ticked"), runs.map(entry)));
  }

  /** Each of `ticked` has a `report`, a `color` and a `label`. */
  show(ticked, note) {
    const runs = ticked.map((run) => ({ ...run, curves: curvesOf(run.report) }));
    const names = new Set(runs.flatMap((run) => [...run.curves.keys()]));
    const marks = { lastStep: lastStepOf(runs.map((run) => run.report)) };
    this.showCharts([...names], (chart, name) => chart.show(null, named(runs, name), marks));
    this.legend.show(runs.map(({ color, label }) => ({ color, label })));
    this.note.textContent = note;
  }
}

function curvesOf(report) {
  return new Map(report.curves.map((curve) => [curve.name, { ...curve, steps: report.axes[curve.axis] }]));
}

function named(runs, name) {
  const having = runs.filter((run) => run.curves.has(name));
  return having.map(({ curves, color, label }) => ({ ...curves.get(name), color, label }));
}

function lastStepOf(reports) {
  return Math.max(1, ...reports.flatMap(({ axes, progress }) => [progress.step ?? 0, ...axes.map((steps) => steps.at(-1))]));
}

// Which of a script's trainings, such as its folds, a report or a start belongs to.
function fitOf({ fit = 1 }) {
  return fit;
}

function startMarks(report) {
  return report.starts
    .slice(1)
    .filter((start) => start.step !== null && fitOf(start) === fitOf(report))
    .map((start) => ({ step: start.step, label: start.restart ? "restart" : `try ${start.try}` }));
}

function note(charted, logged, isRunning) {
  if (!charted) {
    return `No metrics${isRunning ? " yet" : ""}. They come from run.log, or from the Lightning or Trainer callback.`;
  }
  return logged > charted ? `${count(logged - charted)} more are only in this training's metrics.jsonl.` : "";
}
