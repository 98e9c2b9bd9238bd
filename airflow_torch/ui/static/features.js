// What prepare did: the parts that it built, the drift of their rows, and the fitted features.

import { el } from "./dom.js";
import { count, percent, plural, signed } from "./format.js";
import { section, table } from "./parts.js";
import { shares, spread } from "./spread.js";

export function parts({ parts: found, reused, rows_built: built, rows_reused: kept }) {
  if (!found || reused || (found.total === 1 && !found.reasons.length)) return null;
  const line = (label, number, rows) => ({
    label: `${label}: ${plural(number, "part")}`,
    text: plural(rows, "row"),
    share: rows / (built + kept),
  });
  return section(
    "Built and reused",
    shares([line("Reused", found.total - found.built, kept), { ...line("Built", found.built, built), tone: "added" }]),
    found.reasons.map((reason) => el("p.muted", reason)),
  );
}

export function drift({ drift: found }) {
  if (!found) return null;
  if (!found.rows && !found.column_count) return section("Drift", el("p.muted", "The model has seen all these rows."));
  const marked = (text, isExceeded) => (isExceeded ? el("strong.exceeded", `${text}, past its limit`) : text);
  const rows = found.columns.map((column) => {
    const cell = (figure, write) => (figure in column ? marked(write(column[figure]), column.exceeded.includes(figure)) : "");
    const share = (figure) => cell(figure, (now) => `${percent(now)} (was ${percent(column[`fitted_${figure}`])})`);
    return [column.name, share("nulls"), cell("shift", signed), share("unseen")];
  });
  const size = marked(`${found.rows_ratio.toFixed(2)} times the usual rows`, found.rows_exceeded);
  const against = `${plural(found.rows, "new row")} against the model's ${count(found.fitted_rows)}. `;
  return section(
    "Drift",
    el("p.muted", against, "Each figure is that of the new file or partition that differs most. In size: ", size, "."),
    table(["Column", "Nulls", "Shift in standard deviations", "Unseen values"], rows, found.column_count),
  );
}

export function features({ features: list, part_count: total, is_fitted_afresh: isAfresh }) {
  if (!total) return null;
  const fitted = (part) => (part.spread ? el("div.balance", spread(part.spread, part.column), part.fitted) : part.fitted);
  const rows = list.flatMap(({ name, kind, parts: columns }) =>
    columns.map((part, index) => [index ? "" : name, index ? "" : kind, part.column, fitted(part)]),
  );
  return section(
    "Fitted features",
    table(["Feature", "Kind", "Column", "Fitted"], rows, total),
    isAfresh && el("p.muted", "They were fitted afresh. Drift is measured against an earlier fit, which is given in ", el("code", "fitted_from"), "."),
  );
}
