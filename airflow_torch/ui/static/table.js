// The table of trainings, which sorts by any column and has a tick on each row.

import { el, styled } from "./dom.js";
import { shortened } from "./trainings.js";

const byText = new Intl.Collator("en", { numeric: true }).compare;

export class TrainingsTable {
  #sort = { id: "run", isDescending: true };
  #boxes = new Map();
  #shown;

  constructor(onTick) {
    this.onTick = onTick;
    this.node = el("div.table.trainings");
    this.node.tabIndex = 0;
  }

  /** `trainings` come in the order that holds among equals. */
  show(trainings, columns) {
    this.#shown = [trainings, columns];
    if (!columns.some(({ id }) => id === this.#sort.id)) this.#sort = { id: "run", isDescending: true };
    const { value } = columns.find(({ id }) => id === this.#sort.id);
    const rows = trainings.toSorted((one, other) => compare(value(one), value(other), this.#sort.isDescending));
    const body = rows.map((training, place) => {
      const [first, ...cells] = columns.map((column) => column.cell(training));
      const row = el("tr", el("td", el("div.run", this.#box(training), first)), cells.map((cell) => el("td", cell)));
      // No line between the trainings of one DAG run.
      row.classList.toggle("joined", this.#sort.id === "run" && rows[place + 1]?.run_id === training.run_id);
      return row;
    });
    const focus = this.node.contains(document.activeElement) && document.activeElement;
    this.node.replaceChildren(el("table", el("thead", el("tr", columns.map((one) => this.#heading(one)))), el("tbody", body)));
    if (focus) [...this.node.querySelectorAll("button, input")].find((control) => control.name === focus.name)?.focus({ preventScroll: true });
  }

  /** `colors` has one for each ticked row's key. */
  showTicks(colors, isFull) {
    for (const [key, box] of this.#boxes) {
      Object.assign(box, { checked: colors.has(key), disabled: !box.hasCurves || (isFull && !colors.has(key)) });
      styled(box, { accentColor: colors.has(key) ? `var(${colors.get(key)})` : "" });
    }
  }

  #box({ key, when, task_id: task, trial, has_curves: hasCurves }) {
    if (!this.#boxes.has(key)) {
      const box = Object.assign(el("input"), { type: "checkbox", name: key });
      box.ariaLabel = `Draw ${[when, task, trial].filter(Boolean).join(" · ")}`;
      box.onchange = () => this.onTick(key);
      this.#boxes.set(key, box);
    }
    return Object.assign(this.#boxes.get(key), { hasCurves });
  }

  #heading({ id, title, part, isDescending = false }) {
    const isSorted = id === this.#sort.id;
    const button = Object.assign(el("button", shortened(title, 28), part && el("span.muted", ` ${part}`)), { name: id, title });
    button.onclick = () => {
      this.#sort = { id, isDescending: isSorted ? !this.#sort.isDescending : isDescending };
      this.show(...this.#shown);
    };
    const heading = el("th", button);
    if (isSorted) heading.ariaSort = this.#sort.isDescending ? "descending" : "ascending";
    return heading;
  }
}

/** Rows without a value come last, whichever the direction. */
function compare(one, other, isDescending) {
  if (one == null || other == null) return (one == null) - (other == null);
  const [isNumber, isOtherNumber] = [one, other].map((value) => typeof value === "number");
  const order = isNumber && isOtherNumber ? one - other : isOtherNumber - isNumber || byText(one, other);
  return isDescending ? -order : order;
}
