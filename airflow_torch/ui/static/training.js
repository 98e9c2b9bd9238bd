import { Curves } from "./curves.js";
import { el, Slot, styled } from "./dom.js";
import { bytes, count, duration, percent, sum, value } from "./format.js";
import { JobView } from "./job.js";
import { address, alert, failures, progressBar, section, stats, table } from "./parts.js";

const PHASES = { data: "Data", compute: "Compute", exchange: "Exchange", checkpoint: "Checkpoints" };
const OURS = "torchrun.";
const LAUNCH = {
  program: "Program",
  launcher: "Launcher",
  strategy: "Strategy",
  nnodes: "Nodes",
  nproc_per_node: "Ranks on each node",
  gpus_per_node: "GPUs on each node",
};

export class TrainingView {
  constructor(root) {
    this.head = new Slot(head);
    this.job = new JobView();
    this.settings = new Slot(settings);
    this.parent = new Slot((uri) => address("Parent model", uri));
    this.failures = new Slot(failures);
    this.advice = new Slot((text) => text && alert("warning", text));
    this.curves = new Curves();
    this.time = new Slot(time);
    this.ranks = new Slot(ranks);
    this.model = new Slot((uri) => address("Model", uri));
    this.folder = new Slot((uri) => address("Run folder", uri));
    const news = [this.head, this.model, this.parent, this.failures, this.advice, this.job];
    const details = [this.curves, this.settings, this.time, this.ranks, this.folder];
    root.replaceChildren(...[...news, ...details].map((part) => part.node));
  }

  show(report, state, earlierRuns) {
    const { summary, world_size: worldSize } = report;
    const phase = phaseOf(report, state);
    this.head.show(headline(report, phase), report.progress.fraction, phase, report.note);
    this.job.show(report, state === "running");
    this.parent.show(summary?.parent);
    this.settings.show(summary?.settings ?? {}, summary?.datasets ?? []);
    this.model.show(report.model_uri);
    this.folder.show(report.uri);
    this.failures.show(report.failures, state);
    this.advice.show(report.advice);
    // A training that never began has no use for advice on logging.
    this.curves.node.hidden = !report.uri || (phase !== "running" && !report.ranks.length && !report.curves.length);
    this.curves.show(report, earlierRuns, state === "running");
    this.time.show(report.phases);
    this.ranks.show(report.ranks, worldSize);
  }

  repaint() {
    this.curves.repaint();
  }
}

/** Only the report knows whether training came to its end: a person may have marked the task as a success. */
function phaseOf(report, state) {
  if (state !== "running") return report.state === "success" ? "done" : "stopped";
  if (report.jobs?.current.state === "waiting") return "waiting";
  return report.ranks.length ? "running" : "starting";
}

function headline({ progress, starts, fit, summary, world_size: worldSize }, phase) {
  const { step, epoch, epochs, fraction, seconds_left: left, rows_per_second: rows, tokens_per_second: tokens } = progress;
  const [isRunning, isOver] = [phase === "running", ["done", "stopped"].includes(phase)];
  const ofEpoch = isRunning && epoch && !epochs ? " in this epoch" : "";
  const inEpoch = epoch && (epochs ? `${epoch} of ${epochs}` : String(epoch));
  const stoppedAt = epoch ? ` at epoch ${inEpoch}` : step ? ` at step ${count(step)}` : "";
  const words = {
    starting: "Starting",
    waiting: "Waiting",
    running: fraction == null ? "Running" : percent(fraction),
    done: "Done",
    stopped: `Stopped${stoppedAt}`,
  };
  return [
    [`Progress${ofEpoch}`, words[phase]],
    [`Time left${ofEpoch}`, isRunning && left != null && duration(left)],
    ["Training in the script", fit > 1 && `No. ${count(fit)}`],
    ["Step", step != null && (epoch || phase !== "stopped") && count(step)],
    ["Epoch", phase !== "stopped" && inEpoch],
    ["Rows a second", (isRunning || isOver) && rows && (rows < 100 ? value(rows, 2) : count(rows))],
    ["Tokens a second", (isRunning || isOver) && tokens && count(tokens)],
    ["Ranks", worldSize && count(worldSize)],
    ["Resumed from step", starts.at(-1)?.step && count(starts.at(-1).step)],
    ["Ran for", isOver && summary?.seconds && duration(summary.seconds)],
    ["GPU hours", summary?.gpu_seconds && hours(summary.gpu_seconds / 3600)],
  ];
}

const hours = (number) => (number < 100 ? String(Number(number.toPrecision(number < 1 ? 2 : 3))) : count(number));

function head(pairs, fraction, phase, note) {
  const state = { done: "success", stopped: "failed" }[phase] ?? "running";
  const share = phase === "done" ? 1 : (fraction ?? (["starting", "running"].includes(phase) ? null : 0));
  return [stats(pairs), progressBar(share, state), state === "running" && phase !== "waiting" && note && el("p.muted", note)];
}

function settings(all, datasets) {
  // Sorted, since an XCom does not keep their order.
  const given = Object.keys(all).sort().flatMap((name) => (name.startsWith(OURS) ? [] : [[name, all[name]]]));
  const ofStrategy = `${OURS}strategy.`;
  const launch = [
    ...Object.entries(LAUNCH).map(([name, label]) => [label, all[OURS + name]]),
    ...Object.entries(all).flatMap(([name, text]) => (name.startsWith(ofStrategy) ? [[name.slice(ofStrategy.length), text]] : [])),
  ].filter(([, text]) => text != null);
  const part = (title, rows) => rows.length > 0 && section(title, table(["Name", "Value"], rows));
  const rowsOf = (one) => [one.name ? `Rows of ${one.name}` : "Rows of data", count(sum(one.rows))];
  return launch.length > 0 && el("div.columns.settings", part("Arguments", given), part("Launch", [...launch, ...datasets.map(rowsOf)]));
}

function time(phases) {
  const total = sum(phases);
  if (!total) return null;
  const spent = Object.keys(PHASES).filter((phase) => phases[phase]);
  const label = (phase) => `${PHASES[phase]} ${percent(phases[phase] / total)} (${duration(phases[phase])})`;
  return section(
    "Where the time goes",
    phaseBar(phases),
    el("div.legend", spent.map((phase) => el("span", el(`i.swatch.phase-${phase}`), label(phase)))),
  );
}

function phaseBar(phases = {}) {
  const total = sum(phases);
  const parts = Object.entries(PHASES).map(([phase, name]) => {
    const part = styled(el(`div.phase-${phase}`), { width: `${(100 * (phases[phase] ?? 0)) / total}%` });
    part.title = `${name} ${percent(phases[phase] / total)}`;
    return part;
  });
  return total ? el("div.phases", parts) : "";
}

function ranks(list, worldSize) {
  if (!list.length) return null;
  const hasGpus = list.some((rank) => rank.gpu);
  const isTimed = list.some((rank) => sum(rank.phases));
  const columns = [
    ["Rank", (rank) => String(rank.rank)],
    ["Host", (rank) => rank.host],
    ["Memory", (rank) => (rank.memory ? bytes(rank.memory) : "")],
    ["GPU", ({ gpu }) => gpu?.name ?? "None"],
    hasGpus && ["GPU memory", ({ gpu }) => gpu && `${bytes(gpu.used)} of ${bytes(gpu.total)}`],
    hasGpus && ["GPU busy", ({ gpu }) => gpu?.utilization != null && `${gpu.utilization}%`],
    isTimed && ["Time", (rank) => phaseBar(rank.phases)],
  ].filter(Boolean);
  const rows = list.map((rank) => columns.map(([, cell]) => cell(rank)));
  return section("Ranks", table(columns.map(([heading]) => heading), rows, worldSize));
}
