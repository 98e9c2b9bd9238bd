// Asks for a task's report, or for a DAG's trainings, again and again, and shows what fits.

import { fetchDeferredReport, fetchInstance, fetchReport, fetchTrainings, ownTask } from "./api.js";
import { ContestView } from "./contest.js";
import { DatasetView } from "./dataset.js";
import { el, Slot } from "./dom.js";
import { alert } from "./parts.js";
import { isAtWork, isCutShort } from "./states.js";
import { followTheme } from "./theme.js";
import { TrainingView } from "./training.js";

const FORMAT_VERSION = 1;
const VIEWS = { training: TrainingView, dataset: DatasetView, contest: ContestView };
const ENDED = ["success", "failed", "skipped", "upstream_failed", "removed"];
const [LIVE_MS, IDLE_MS] = [2000, 15_000];
const NO_TASK = ["You may not see this task", "Ask for access to its DAG."];
const NO_DAG = ["You may not see this DAG", "Ask for access to its runs and task instances."];

const root = document.getElementById("report");
const notice = new Slot((text) => text && alert("quiet", text), document.getElementById("notices"));
let view, earlierRuns, comparedAt;

async function refreshDag() {
  const began = performance.now();
  const [listed, { CompareView }] = await Promise.all([fetchTrainings(), import("./compare.js")]);
  if (listed.trainings.length) (view ??= new CompareView(root)).show(listed);
  else showEmpty("No trainings to compare", "The trainings of this DAG appear here once they have started.");
  const cure = "If a newer airflow-torch wrote them, upgrade the package on Airflow's API server.";
  notice.show(listed.unreadable > 0 && `Reports that cannot be read are left out: ${listed.unreadable}. ${cure}`);
  const isLive = listed.trainings.some(({ instance }) => !ENDED.includes(instance.state));
  // A long list is work for the API server, so it is asked for less often.
  return Math.max(isLive ? 2 * LIVE_MS : IDLE_MS, 30 * (performance.now() - began));
}

async function refreshTask() {
  // In this order, a task that has ended has stored its last report.
  const instance = await fetchInstance(ownTask);
  const stored = instance && (await fetchReport(ownTask));
  // A task that has woken runs for some seconds before it reports again.
  const isAway = instance?.state !== "running" || stored?.is_deferred;
  const mayBeDeferred = stored?.kind === "training" && stored.state === "running" && isAway;
  const report = (mayBeDeferred && (await fetchDeferredReport(ownTask))) || stored;
  const View = report?.version <= FORMAT_VERSION && VIEWS[report.kind];
  if (View) {
    if (!(view instanceof View)) view = new View(root);
    const cutShort = instance.state === "success" ? "success" : "failed";
    const state = isCutShort(instance, report) ? cutShort : report.state;
    notice.show(caveat(instance, report));
    view.show(report, state, earlierRuns ?? []);
    // Again once it has its settings, and when it has ended: a sweep's other trials run at the same time.
    const stage = `${report.uri} ${state}`;
    if (View === TrainingView && stage !== comparedAt) {
      comparedAt = stage;
      const { fetchEarlierRuns } = await import("./earlier.js");
      earlierRuns = await fetchEarlierRuns(instance).catch(() => []);
      view.show(report, state, earlierRuns);
    }
  } else {
    showEmpty(...whyEmpty(instance, report));
  }
  return instance && !ENDED.includes(instance.state) ? LIVE_MS : IDLE_MS;
}

function caveat(instance, report) {
  const isRunning = isAtWork(instance, report);
  if (isRunning ? report.try < instance.try_number : !ENDED.includes(instance.state)) {
    return `This is try ${report.try}. The next one has not reported yet.`;
  }
  if (instance.state === "success" && report.state !== "success" && report.try === instance.try_number) {
    return "This task did not report its end, as when it is marked as a success by hand. This is its last report.";
  }
  if (!isRunning && report.state === "running") {
    return "The task ended before its last report, so this is not its final state. Its log says more.";
  }
  return report.try < instance.try_number ? `This is try ${report.try}. Later tries left no report.` : null;
}

function whyEmpty(instance, report) {
  if (report?.version > FORMAT_VERSION) {
    return ["This report is from a newer airflow-torch", "Upgrade the package on Airflow's API server."];
  }
  if (report) {
    return ["The report is not in Airflow's database", "The tab cannot read a [workers] state_store_backend."];
  }
  if (!instance || !isOurs(instance)) {
    return ["Nothing to show for this task", "This tab follows the data and training tasks of airflow-torch."];
  }
  if (!ENDED.includes(instance.state)) return ["No report yet", "It appears once the task is running."];
  if (!instance.try_number || !["success", "failed"].includes(instance.state)) return ["This task did not run", ""];
  const gone = "Airflow's state store no longer holds it, or the task ended before it could report.";
  return ["The report has expired", `${gone} The task's files are not affected.`];
}

/** The fields tell a subclass too, once the task has begun. */
function isOurs({ operator_name: name, rendered_fields: fields }) {
  const isNamed = /^((Repartition|Prepare|Torchrun|Predict|Publish)Operator|@task\.torchrun)$/.test(name);
  return isNamed || ("storage_conn_id" in (fields ?? {}) && ("launcher" in fields || "reuse" in fields));
}

function showEmpty(title, text) {
  view = null;
  notice.show(null);
  root.replaceChildren(el("div.empty", el("h2", title), el("p", text)));
}

function showError(error) {
  if (error.status === 401) showEmpty("You are not logged in", "Reload Airflow's page to log in.");
  else if (error.status === 403) showEmpty(...(ownTask ? NO_TASK : NO_DAG));
  else notice.show(`This page could not be updated, and will try again. ${error.message}.`);
  return error.status < 500 ? IDLE_MS : 2 * LIVE_MS;
}

async function follow() {
  const refresh = ownTask ? refreshTask : refreshDag;
  setTimeout(follow, document.hidden ? LIVE_MS : await refresh().catch(showError));
}

followTheme(() => view?.repaint());
follow();
