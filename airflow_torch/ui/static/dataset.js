import { el, Slot, styled } from "./dom.js";
import { drift, features, parts } from "./features.js";
import { bytes, count, percent, plural } from "./format.js";
import { address, alert, copyButton, failures, progressBar, section, stats, table } from "./parts.js";
import { model, outputs } from "./predictions.js";
import { rowBalance, source } from "./source.js";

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
  const failed = failures(report.failures, state);
  if (!report.uri) return [working(report.progress, state), failed, model(report), source(report), drift(report)];
  const total = (part) => report.splits.reduce((sum, split) => sum + split[part], 0);
  return report.model ? predictions(report, total, state, failed) : dataset(report, total, state, failed);
}

function dataset(report, total, state, failed) {
  const isPartly = !report.reused && report.rows_reused > 0;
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
    warnings(report),
    failed,
    source(report),
    rowBalance(report),
    parts(report),
    drift(report),
    features(report),
    splits(report, total("rows")),
    schema(report),
  ];
}

function predictions(report, total, state, failed) {
  return [
    stats([
      ["Predictions", count(total("rows"))],
      ["Scored", report.reused ? "Earlier" : "By this task"],
      ["Size", bytes(total("bytes"))],
      ["Parquet files", count(total("shards"))],
    ]),
    progressBar(1, state),
    address("Predictions", report.uri),
    address("Destination", report.destination),
    report.reused && alert("quiet", "Nothing had changed since an earlier task made these predictions."),
    warnings(report),
    failed,
    outputs(report),
    model(report),
    source(report),
    rowBalance(report),
    schema(report),
  ];
}

function warnings({ bad_rows: badRows, notes = [] }) {
  const heading = badRows > 0 && el("strong", `${plural(badRows, "bad row")} left out: see bad_rows.json.`);
  return (heading || notes.length > 0) && alert("warning", heading, notes.map((note) => el("p", note)));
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

function splits(report, allRows) {
  const rows = report.splits.map((split) => [
    split.name,
    count(split.rows),
    percent(split.rows / (allRows || 1)),
    bytes(split.bytes),
    el("div.balance", count(split.shards), shardSizes(split)),
    split.uri && copyButton(split.uri, "Copy path"),
  ]);
  const others = report.splits[0]?.uri ? ", and other programs a split's" : "";
  const hint = el("p.muted", "Operators and ", el("code", "open_dataset"), ` take the dataset's path${others}.`);
  const headings = ["Split", "Rows", "Share", "Size", "Shards", ""];
  return section("Splits", table(headings, rows, report.split_count), hint);
}

function shardSizes({ sizes, shards, least_bytes: least, median_bytes: median }) {
  const bars = sizes.map((size) => styled(el("div"), { height: `${Math.max(4, (100 * size) / sizes[0])}%` }));
  const range = `${bytes(least)} to ${bytes(sizes[0])}, median ${bytes(median)}`;
  return shards > 1 && [el("div.bars", bars), el("span.muted", range)];
}

function schema({ columns, column_count: total }) {
  const rows = columns.map((column) => [column.name, el("code", column.type)]);
  return section("Schema", table(["Column", "Type"], rows, total));
}
