// What a task read, and where the rows went.

import { el } from "./dom.js";
import { bytes, count } from "./format.js";
import { facts, section } from "./parts.js";
import { shares } from "./spread.js";

const MOST_NAMES = 5;

export function source({ source: found }) {
  if (!found) return null;
  const { names, files, files_outside_window: outside } = found;
  const more = found.name_count - Math.min(names.length, MOST_NAMES);
  return section(
    "Source",
    names.slice(0, MOST_NAMES).map((name) => el("div.address", el("code", name))),
    more > 0 && el("p.muted", `And ${count(more)} more.`),
    facts([
      ["Format", found.format],
      ["Snapshot", found.snapshot ?? "unknown, unless source_version names it"],
      ["Window", found.window],
      ["Files", files && (outside ? `${count(files)} of ${count(files + outside)}` : count(files))],
      ["Size", found.bytes && bytes(found.bytes)],
    ]),
  );
}

export function rowBalance({ rows, source: found }) {
  if (!rows) return null;
  const isCounted = rows.in != null;
  let level = rows.changes.reduce((before, change) => before - change.rows, rows.out);
  const levels = [level, ...rows.changes.map((change) => (level += change.rows))];
  const most = Math.max(...levels);
  const total = (label, number) => ({ label, text: count(number), share: number / most, tone: "total" });
  const changes = rows.changes.map(({ reason, rows: number }, index) => ({
    label: reason[0].toUpperCase() + reason.slice(1),
    text: `${number > 0 ? "+" : "-"}${count(Math.abs(number))}`,
    share: Math.abs(number) / most,
    start: Math.min(levels[index], levels[index + 1]) / most,
    tone: number > 0 ? "added" : "removed",
  }));
  return section(
    "Rows in and out",
    shares([...(isCounted ? [total(found.window ? "In the window" : "In the source", rows.in)] : []), ...changes, total("Out", rows.out)]),
    !isCounted && el("p.muted", "The rows that refine got are not counted: for this source, that would take a second pass."),
  );
}
