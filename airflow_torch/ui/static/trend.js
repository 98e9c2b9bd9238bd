// One metric over a DAG's runs, with a line for each task and a ring on each model that was published.

import { dateFormat, timeZone } from "./dates.js";
import { el, Slot } from "./dom.js";
import { plural, value } from "./format.js";
import { dots, nearest, Plot, swatch } from "./plot.js";
import { themed } from "./theme.js";
import { groupsOf } from "./trainings.js";

const DAY = 86_400;
const MOST_LINES = 8;
// With fewer, the table says it all.
const FEWEST_MANUAL_RUNS = 3;

export class Trend extends Plot {
  #lines = [];
  #legend = new Slot(legend, el("div.legend.ends"));

  constructor() {
    super("");
    this.node.classList.add("trend");
    this.node.append(this.#legend.node);
  }

  show(trainings, ranking) {
    const { metric } = ranking;
    const groups = groupsOf(trainings).map((group) => ({ best: ranking.ranked(group)[0], size: group.length }));
    const ended = groups.filter(({ best }) => best).reverse();
    const runs = (list) => new Set(list.map(({ best }) => best.run_id)).size;
    // A run by hand is often an experiment, which would hide a slow decay.
    const scheduled = ended.filter(({ best }) => best.is_scheduled);
    const isScheduled = runs(scheduled) > 1;
    const drawn = isScheduled ? scheduled : ended;
    this.node.hidden = !isScheduled && runs(drawn) < FEWEST_MANUAL_RUNS;
    if (this.node.hidden) return;

    const point = ({ best }) => ({
      x: best.time / 1000,
      y: ranking.last(best, metric),
      when: [best.when, best.trial].filter(Boolean).join(" · "),
      isPublished: Boolean(best.publication) && best.publication.kind !== "rejected",
    });
    const tasks = [...Map.groupBy(drawn, ({ best }) => best.task_id)];
    // A single line takes no colour, which beside the curves would stand for a ticked row.
    const color = (n) => (tasks.length > 1 ? `--series-${n}` : "--muted");
    const lines = tasks.slice(0, MOST_LINES).map(([task, own], n) => ({ task, color: color(n), points: own.map(point) }));
    this.title.title = this.title.textContent = `${metric} over the ${isScheduled ? "scheduled " : ""}runs`;
    this.canvas.ariaLabel = `${this.title.textContent}: ${plural(drawn.length, "point")}`;
    this.#legend.show(
      lines.length > 1 ? lines.map(({ task, color }) => ({ task, color })) : [],
      lines.some(({ points }) => points.some((one) => one.isPublished)),
      [
        drawn.some(({ size }) => size > 1) && "The best trial of each run",
        runs(ended) > runs(drawn) && `Without ${plural(runs(ended) - runs(drawn), "run")} started by hand`,
        tasks.length > MOST_LINES && `Only the first ${MOST_LINES} tasks`,
      ],
    );
    if (JSON.stringify(lines) === JSON.stringify(this.#lines)) return;
    this.#lines = lines;
    this.rebuild();
  }

  repaint() {
    if (this.#lines.length) this.rebuild();
  }

  data() {
    return uPlot.join(this.#lines.map(({ points }) => [points.map(({ x }) => x), this.drawable(points.map(({ y }) => y))]));
  }

  options() {
    const times = this.#lines.flatMap(({ points }) => points.map(({ x }) => x));
    const [first, last] = [Math.min(...times), Math.max(...times)];
    const margin = 0.03 * (last - first) || 60;
    // Runs that are days apart get no ticks for the hours between them.
    const space = (_, __, from, to, width) => Math.max(70, last - first >= 2 * DAY ? (width * DAY) / (to - from) - 1 : 0);
    return {
      tzDate: (seconds) => uPlot.tzDate(new Date(1000 * seconds), timeZone),
      x: { range: () => [first - margin, last + margin] },
      xAxis: { space, values: (_, ticks, __, ___, stride) => tickLabels(ticks, stride) },
      series: [{}, ...this.#lines.map(({ color }) => ({ stroke: themed(color), width: 1.75, points: dots(themed(color)) }))],
    };
  }

  drawMarks(plot) {
    const { ctx } = plot;
    ctx.save();
    Object.assign(ctx, { strokeStyle: themed("--success"), lineWidth: 1.5 * devicePixelRatio });
    for (const { points } of this.#lines) {
      const radius = (points.length > 60 ? 2.5 : 5.5) * devicePixelRatio;
      for (const { x, y } of points.filter((point) => point.isPublished)) {
        ctx.beginPath();
        ctx.arc(plot.valToPos(x, "x", true), plot.valToPos(y, "y", true), radius, 0, 2 * Math.PI);
        ctx.stroke();
      }
    }
    ctx.restore();
  }

  tipAt(time) {
    return this.#lines.map(({ points, color }) => {
      const { y, when } = points[nearest(points.map(({ x }) => x), time)];
      return el("div", swatch(color), value(y, 6), el("span.muted", when));
    });
  }
}

function tickLabels(ticks, stride) {
  const date = dateFormat(stride >= 28 * DAY ? { month: "short", year: "numeric" } : { day: "numeric", month: "short" });
  const clock = dateFormat({ timeStyle: stride < 60 ? "medium" : "short" });
  return ticks.map((tick) => (stride >= DAY || clock(1000 * tick) === "00:00" ? date : clock)(1000 * tick));
}

function legend(lines, hasPublished, notes) {
  return [
    lines.map(({ task, color }) => el("span", swatch(color), task)),
    hasPublished && el("span", el("i.swatch.ring"), "Published"),
    notes.map((note) => note && el("span", note)),
  ];
}
