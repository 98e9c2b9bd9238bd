// Where a training's job is, and why it has restarted. A report's `jobs` comes from reports/job.py.

import { dateFormat } from "./dates.js";
import { el, Slot } from "./dom.js";
import { count, duration } from "./format.js";
import { alert, section, stats, table } from "./parts.js";

const SCHEDULERS = { slurm: "Slurm", kubernetes: "Kubernetes" };
const HOSTS_SHOWN = 8;
const RESTARTS_SHOWN = 5;

export class JobView {
  constructor() {
    // Each by itself, so that the id and the causes can be selected while the times go on.
    this.title = new Slot((scheduler, id) => el("h2", `${scheduler} job ${id ?? "(not submitted)"}`));
    this.stats = new Slot(stats);
    this.reasons = new Slot(reasons);
    this.restarts = new Slot(restarts);
    this.job = el("section.job", this.title.node, this.stats.node, this.reasons.node);
    this.node = el("div.slot", this.job, this.restarts.node);
  }

  show({ jobs, saved, state }, isRunning) {
    const scheduler = SCHEDULERS[jobs?.current.launcher];
    this.job.hidden = !scheduler;
    this.node.hidden = !scheduler && !jobs?.restarts.length;
    if (this.node.hidden) return;
    const { current: job, earlier } = jobs;
    const restartCount = earlier.restarts + (job.restarts ?? 0);
    const waits = isRunning && job.state === "waiting";
    const waiting = job.idle_since ? `Waiting for ${since(job.idle_since)}` : "Waiting";
    this.title.show(scheduler, job.id);
    this.stats.show([
      ["State", isRunning && job.state && (waits ? waiting : "Running")],
      [waits && job.hosts.length && job.idle_since ? "Last on" : "Nodes", nodes(job)],
      ["Restarts", count(restartCount)],
      ["Newest checkpoint", state !== "success" && checkpoint(saved, isRunning)],
    ]);
    this.reasons.show(scheduler, isRunning && job.why, isRunning && job.trouble);
    this.restarts.show(jobs.restarts, restartCount);
  }
}

function nodes({ machines, hosts, nnodes }) {
  if (!hosts.length) return machines ?? `${count(nnodes)} asked for`;
  const more = hosts.length > HOSTS_SHOWN ? ` and ${count(nnodes - HOSTS_SHOWN)} more` : "";
  return machines ?? hosts.slice(0, HOSTS_SHOWN).join(", ") + more;
}

function checkpoint(saved, isRunning) {
  if (!saved) return isRunning ? "None yet" : "None reported";
  const parts = [saved.step != null && `Step ${count(saved.step)}`, saved.time && `${since(saved.time)} ago`];
  return parts.filter(Boolean).join(", ");
}

function since(time) {
  const seconds = Math.max(1, Math.round(Date.now() / 1000 - time));
  return seconds < 2 * 86_400 ? duration(seconds) : `${count(seconds / 86_400)} days`;
}

function reasons(scheduler, why, trouble) {
  const away = `No news from ${scheduler} just now, so the job's state may be out of date.`;
  return [
    why && alert("quiet", why),
    trouble && alert("warning", away, el("details", el("summary", "Details"), el("p", trouble))),
  ].filter(Boolean);
}

/** `list` has the latest first. */
function restarts(list, total) {
  if (!list.length) return null;
  const when = dateFormat({ day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", second: "2-digit" });
  const row = (one) => [count(one.number), el("time", when(1000 * one.time)), count(one.try), SCHEDULERS[one.by] ?? one.by, one.cause];
  const headings = ["Restart", "When", "Try", "By", "Cause"];
  const [latest, older] = [list.slice(0, RESTARTS_SHOWN).map(row), list.slice(RESTARTS_SHOWN).map(row)];
  if (!older.length) return section("Restarts", table(headings, latest, total));
  const more = el("details", el("summary.muted", "Earlier restarts"), table(headings, older, total - RESTARTS_SHOWN));
  return section("Restarts", table(headings, latest), more);
}
