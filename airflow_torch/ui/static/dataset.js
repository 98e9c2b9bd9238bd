import { el, Slot, styled } from "./dom.js";
import { bytes, count, percent, plural } from "./format.js";
import { address, alert, failures, progressBar, section, stats, table } from "./parts.js";

export class DatasetView {
  constructor(root) {
    this.slot = new Slot(draw);
    root.replaceChildren(this.slot.node);
  }

  show({ time, ...report }, state) {
    this.slot.show(report, state);
  }

  repaint() {}
}

function draw(report, state) {
  if (!report.uri) return [working(report.progress, state), failures(report.failures, state), drift(report)];
  const isPartly = !report.reused && report.rows_reused > 0;
  const total = (part) => report.splits.reduce((sum, split) => sum + split[part], 0);
  return [
    stats([
      ["Dataset", report.reused ? "Reused" : isPartly ? "Updated" : "Built"],
      ["Rows", count(total("rows"))],
      ["Rows built", isPartly && count(report.rows_built)],
      ["Rows reused", isPartly && count(report.rows_reused)],
      ["Size", bytes(total("bytes"))],
      ["Shards", count(total("shards"))],
      ["Format", report.format === "arrow" ? "Arrow" : "Parquet"],
    ]),
    progressBar(1, state),
    address("Dataset", report.uri),
    report.reused && alert("quiet", "Nothing had changed since an earlier task built this dataset."),
    report.bad_rows > 0 && alert("warning", `${plural(report.bad_rows, "bad row")} left out: see bad_rows.json.`),
    reading(report),
    failures(report.failures, state),
    drift(report),
    splits(report, total("rows")),
    el("div.columns", schema(report), features(report)),
  ];
}

function reading({ left_out: leftOut = {}, notes = [] }) {
  const counts = Object.entries(leftOut).map(([reason, rows]) => `${count(rows)} ${reason}`);
  if (!counts.length && !notes.length) return null;
  const heading = counts.length > 0 && el("strong", `Rows left out: ${counts.join(", ")}`);
  return alert("warning", heading, notes.map((note) => el("p", note)));
}

function working({ stage, done, total }, state) {
  const isRunning = state === "running";
  return [
    stats([
      [isRunning ? "Stage" : "Stopped in the stage", stage],
      ["Tasks done", total && `${count(done)} of ${count(total)}`],
    ]),
    progressBar(total ? done / total : isRunning ? null : 0, state),
  ];
}

function drift({ drift: found }) {
  if (!found) return null;
  if (!found.rows && !found.column_count) return section("Drift", el("p.muted", "The model has seen all these rows."));
  const marked = (text, isExceeded) => (isExceeded ? el("strong.exceeded", `${text}, past its limit`) : text);
  const rows = found.columns.map((column) => {
    const cell = (figure, write) => (figure in column ? marked(write(column[figure]), column.exceeded.includes(figure)) : "");
    const share = (figure) => cell(figure, (now) => `${percent(now)} (was ${percent(column[`fitted_${figure}`])})`);
    const shift = cell("shift", (now) => `${now < 0 ? "" : "+"}${now.toFixed(2)}`);
    return [column.name, share("nulls"), shift, share("unseen")];
  });
  const size = marked(`${found.rows_ratio.toFixed(2)} times the usual rows`, found.rows_exceeded);
  const against = `${plural(found.rows, "new row")} against the model's ${count(found.fitted_rows)}. `;
  return section(
    "Drift",
    el("p.muted", against, "Each figure is that of the new file or partition that differs most. In size: ", size, "."),
    table(["Column", "Nulls", "Shift in standard deviations", "Unseen values"], rows, found.column_count),
  );
}

function splits(report, allRows) {
  const rows = report.splits.map((split) => [
    split.name,
    count(split.rows),
    percent(split.rows / (allRows || 1)),
    count(split.shards),
    bytes(split.bytes),
    balance(split),
  ]);
  const headings = ["Split", "Rows", "Share", "Shards", "Size", "Shard sizes"];
  return section("Splits", table(headings, rows, report.split_count));
}

function balance({ sizes, shards, least_bytes: least, median_bytes: median }) {
  const bars = sizes.map((size) => styled(el("div"), { height: `${Math.max(4, (100 * size) / sizes[0])}%` }));
  const range = `${bytes(least)} to ${bytes(sizes[0])}, median ${bytes(median)}`;
  return el("div.balance", el("div.bars", bars), el("span.muted", shards > 1 ? range : bytes(sizes[0])));
}

function schema({ columns, column_count: total }) {
  const rows = columns.map((column) => [column.name, el("code", column.type)]);
  return section("Schema", table(["Column", "Type"], rows, total));
}

function features({ features: list, part_count: total }) {
  if (!total) return null;
  const rows = list.flatMap(({ name, kind, parts }) =>
    parts.map((part, index) => [index ? "" : name, index ? "" : kind, part.column, part.fitted]),
  );
  const headings = ["Feature", "Kind", "Column", "Fitted"];
  return section("Fitted features", table(headings, rows, total));
}
