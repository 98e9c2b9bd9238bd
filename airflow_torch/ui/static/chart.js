// One metric by step: a run's mean, the band of its extremes and its marks, and the curves of other runs.

import { el, Slot } from "./dom.js";
import { compact, count, value } from "./format.js";
import { dots, nearest, Plot, swatch } from "./plot.js";
import { themed } from "./theme.js";

const WHOLE_STEPS = [...Array(12).keys()].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));

// With all the digits that metrics/curves.py stores: rounded again, 12.19452 would become 12.194.
const point = (number) => value(number, 6);

export class Chart extends Plot {
  #shown;
  #ends = new Slot(ends, el("div.legend.ends"));

  constructor(name) {
    super(name);
    this.name = name;
    this.node.append(this.#ends.node);
  }

  /**
   * A curve has `steps`, `mean`, `last`, and perhaps `low` and `high`; one in `others` also a `color` and a `label`.
   * With no `curve`, the others are compared as equals.
   */
  show(curve, others, marks) {
    const before = this.#shown;
    this.#shown = { curve, others, marks };
    if (JSON.stringify(before) === JSON.stringify(this.#shown)) return;
    this.last.textContent = curve ? value(curve.last) : "";
    this.#ends.show(others.map(({ color, label, last }) => ({ color, label, last })));
    const lastStep = Math.max(...(curve ? [curve] : others).map(({ steps }) => steps.at(-1)));
    this.canvas.ariaLabel = `The curve${curve ? "" : "s"} of ${this.name}, up to step ${lastStep}`;
    const colors = (curves) => String(curves?.map((other) => other.color));
    if (colors(before?.others) === colors(others)) this.update();
    else this.rebuild();
  }

  data() {
    const { curve, others } = this.#shown;
    const tables = others.map((other) => [other.steps, this.drawable(other.mean)]);
    const own = curve && [curve.high ?? curve.mean, curve.low ?? curve.mean, curve.mean];
    // A null stays a gap, while a step that only another run has is drawn through.
    return uPlot.join(own ? [...tables, [curve.steps, ...own.map((numbers) => this.drawable(numbers))]] : tables);
  }

  options() {
    const { curve, others } = this.#shown;
    const line = (color, width) => ({ stroke: themed(color), width, points: dots(themed(color)) });
    const edge = { stroke: themed("--edge"), width: 0.75, points: { show: false } };
    return {
      // From the data, since the range that uPlot offers for a single point is twice its step.
      x: { time: false, range: (plot) => [0, Math.max(plot.data[0].at(-1) ?? 0, this.#shown.marks.lastStep)] },
      xAxis: { space: 60, incrs: WHOLE_STEPS, values: (_, steps) => steps.map(compact) },
      series: [
        {},
        ...others.map((other) => line(other.color, curve ? 1.25 : 1.5)),
        ...(curve ? [edge, edge, line("--line", 1.75)] : []),
      ],
      bands: curve ? [{ series: [others.length + 1, others.length + 2], fill: themed("--band") }] : [],
    };
  }

  drawMarks(plot) {
    const { ctx, bbox } = plot;
    const { curve, marks } = this.#shown;
    if (!curve) return;
    const px = devicePixelRatio;
    const at = (step) => Math.round(plot.valToPos(step, "x", true));
    const isInside = (step) => step <= plot.scales.x.max;
    ctx.save();
    ctx.fillStyle = themed("--gap");
    curve.steps.forEach((step, index) => {
      if (curve.mean[index] !== null && !curve.gaps?.includes(index)) return;
      const isWide = index > 0 && (curve.low || curve.mean[index - 1] === null);
      const from = isWide ? at(curve.steps[index - 1]) : at(step) - px;
      ctx.fillRect(from, bbox.top, Math.max(at(step) - from, px), bbox.height);
    });
    ctx.fillStyle = themed("--checkpoint");
    for (const step of marks.checkpoints.filter(isInside)) {
      const [x, y] = [at(step), bbox.top + bbox.height];
      ctx.fill(new Path2D(`M${x} ${y - 5 * px} l${3.5 * px} ${6 * px} h${-7 * px} z`));
    }
    ctx.fillStyle = ctx.strokeStyle = themed("--resume");
    Object.assign(ctx, { font: `${10 * px}px ${themed("--font")}`, textAlign: "center", textBaseline: "bottom" });
    ctx.lineWidth = px;
    ctx.setLineDash([4 * px, 3 * px]);
    let labelled = Infinity;
    for (const { step, label } of marks.starts.filter((start) => isInside(start.step)).reverse()) {
      ctx.stroke(new Path2D(`M${at(step)} ${bbox.top} v${bbox.height}`));
      if (labelled - at(step) < 36 * px) continue;
      ctx.fillText(label, (labelled = at(step)), bbox.top - 2 * px);
    }
    ctx.restore();
  }

  tipAt(pointer) {
    const { curve, others } = this.#shown;
    const steps = curve?.steps ?? others.flatMap((other) => other.steps);
    const index = nearest(steps, pointer);
    const [step, low, high] = [steps[index], curve?.low?.[index], curve?.high?.[index]];
    const row = (color, text, label) => el("div", swatch(color), text, label && el("span.muted", label));
    const ofOther = (other) => {
      const place = nearest(other.steps, step);
      // A run of another length has its points elsewhere.
      const isFar = Math.abs(other.steps[place] - step) > 0.05 * other.steps.at(-1);
      const where = isFar ? ` at step ${count(other.steps[place])}` : "";
      return row(other.color, point(other.mean[place]) + where, other.label);
    };
    return [
      el("div.muted", `Step ${count(step)}`),
      curve && row("--line", point(curve.mean[index]) + (low === high ? "" : ` (${point(low)} to ${point(high)})`)),
      ...others.map(ofOther),
    ].filter(Boolean);
  }
}

function ends(others) {
  const end = ({ color, label, last }) => Object.assign(el("span", swatch(color), value(last)), { title: label });
  return others.length > 0 && [el("span", "Last"), others.map(end)];
}
