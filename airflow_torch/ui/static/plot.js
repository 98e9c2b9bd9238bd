// What all charts share: the frame, the axis of values with its log scale, and the tip under the pointer.

import { el, styled } from "./dom.js";
import { compact, value } from "./format.js";
import { themed } from "./theme.js";

const HEIGHT = 210;

export const swatch = (color) => styled(el("i.swatch"), { background: `var(${color})` });

/** A subclass gives `data()`, `options()` (with `x` for its scale and `xAxis`), `drawMarks(plot)` and `tipAt(x)`. */
export class Plot {
  #plot;
  #isLog = false;

  constructor(title) {
    const toggle = el("button", "Log scale");
    toggle.ariaPressed = false;
    toggle.onclick = () => {
      toggle.ariaPressed = this.#isLog = !this.#isLog;
      this.rebuild();
    };
    this.title = Object.assign(el("h3", title), { title });
    this.last = el("span.last");
    this.tip = el("div.tip");
    this.canvas = el("div.plot");
    this.canvas.role = "img";
    this.node = el("figure.chart", el("figcaption", this.title, this.last, toggle), this.canvas);
    new ResizeObserver(() => this.#plot?.setSize(this.#size())).observe(this.canvas);
  }

  rebuild() {
    this.#plot?.destroy();
    this.#plot = new uPlot(this.#options(), this.data(), this.canvas);
    this.#plot.over.append(this.tip);
    this.tip.hidden = true;
  }

  /** Enough while the series stay the same. */
  update() {
    this.#plot.setData(this.data());
  }

  drawable(numbers) {
    return numbers.map((number) => (this.#isLog && number <= 0 ? null : number));
  }

  #size() {
    return { width: this.canvas.clientWidth || 400, height: HEIGHT };
  }

  #options() {
    const { x, xAxis, ...own } = this.options();
    const grid = { stroke: themed("--border"), width: 1 };
    const axis = { stroke: themed("--muted"), font: `11px ${themed("--font")}`, grid, ticks: { show: false } };
    return {
      ...this.#size(),
      legend: { show: false },
      padding: [16, 14, 0, 0],
      cursor: { y: false, drag: { x: false }, points: { show: false } },
      scales: { x, y: this.#isLog ? { distr: 3, range: logRange } : { range: linearRange } },
      axes: [
        { ...axis, size: 28, ...xAxis },
        { ...axis, size: 56, ...(this.#isLog && { splits: logTicks, filter: (_, ticks) => ticks }), values: tickLabels },
      ],
      hooks: { draw: [(plot) => this.drawMarks(plot)], setCursor: [(plot) => this.#hover(plot)] },
      ...own,
    };
  }

  #hover(plot) {
    const { left } = plot.cursor;
    this.tip.hidden = !(left >= 0);
    if (this.tip.hidden) return;
    this.tip.replaceChildren(...this.tipAt(plot.posToVal(left, "x")));
    const isLeft = left < plot.over.clientWidth / 2;
    styled(this.tip, { left: `${left + (isLeft ? 10 : -10)}px`, translate: isLeft ? "" : "-100%" });
  }
}

/** Dots on a curve of few points, and on any point that has no neighbour to be joined to. */
export function dots(color) {
  const filter = (plot, series) => {
    const values = plot.data[series];
    const own = [...values.keys()].filter((index) => values[index] !== undefined);
    const isAlone = (place) => values[own[place - 1]] == null && values[own[place + 1]] == null;
    return own.filter((index, place) => values[index] !== null && (own.length <= 30 || isAlone(place)));
  };
  return { show: false, filter, size: 5, fill: color };
}

export function nearest(steps, step) {
  return steps.reduce((best, own, index) => (Math.abs(own - step) < Math.abs(steps[best] - step) ? index : best), 0);
}

function linearRange(_, low, high) {
  if (low == null || !(low <= high)) return [0, 1];
  const margin = 0.06 * (high - low) || 0.1 * Math.abs(high) || 1;
  return [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
}

function logRange(_, low, high) {
  if (!(low > 0 && low <= high)) return [0.1, 1];
  const margin = low === high ? 2 : (high / low) ** 0.06;
  return [low / margin, high * margin];
}

/** Whole powers of ten where the range has several, then 1, 2 and 5 times those, else equal distances. */
function logTicks(_, __, low, high) {
  const [from, to] = [Math.ceil(Math.log10(low)), Math.floor(Math.log10(high))];
  if (to - from >= 2) {
    const stride = Math.ceil((to - from + 1) / 6);
    return [...Array(to - from + 1).keys()].filter((n) => n % stride === 0).map((n) => 10 ** (from + n));
  }
  const round = [from - 1, from, from + 1].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));
  const inside = round.filter((tick) => low <= tick && tick <= high);
  if (inside.length >= 3) return inside;
  const digits = high / low > 3 ? 2 : high / low > 1.1 ? 3 : 5;
  return [0.1, 0.3, 0.5, 0.7, 0.9].map((share) => Number((low * (high / low) ** share).toPrecision(digits)));
}

function tickLabels(_, ticks) {
  return ticks.map((tick) => (Math.abs(tick) >= 1e4 && Math.abs(tick) < 1e15 ? compact(tick) : value(tick, 5)));
}
