// On a task instance's page: asks for its report, and shows the view that fits.

import { fetchDeferredReport, fetchInstance, fetchReport, ownTask } from "./api.js";
import { ContestView } from "./contest.js";
import { DatasetView } from "./dataset.js";
import { fetchEarlierRuns } from "./earlier.js";
import { IDLE_MS, LIVE_MS, notice, showEmpty, viewOf } from "./page.js";
import { hasEnded, isAtWork, isCutShort } from "./states.js";
import { TrainingView } from "./training.js";

export const FORBIDDEN = ["You may not see this task", "Ask for access to its DAG."];

const FORMAT_VERSION = 1;
const VIEWS = { training: TrainingView, dataset: DatasetView, contest: ContestView };
let earlier = { stage: null, runs: [], retryAt: 0 };

/** Gives the time until the next call. */
export async function refresh() {
  // In this order, a task that has ended has stored its last report.
  const instance = await fetchInstance(ownTask);
  const stored = instance && (await fetchReport(ownTask));
  // A task that has woken runs for some seconds before it reports again. ui/trainings.py chooses alike.
  const isAway = instance?.state !== "running" || stored?.is_deferred;
  const mayBeDeferred = stored?.kind === "training" && stored.state === "running" && isAway;
  const report = (mayBeDeferred && (await fetchDeferredReport(ownTask))) || stored;
  const View = report?.version <= FORMAT_VERSION && VIEWS[report.kind];
  if (View) {
    const view = viewOf(View);
    const cutShort = instance.state === "success" ? "success" : "failed";
    const state = isCutShort(instance, report) ? cutShort : report.state;
    notice.show(caveat(instance, report));
    view.show(report, state, earlier.runs);
    // Again once it has its settings, and when it has ended: a sweep's other trials run at the same time.
    const stage = `${report.uri} ${state}`;
    if (View === TrainingView && stage !== earlier.stage && performance.now() >= earlier.retryAt) {
      try {
        earlier = { stage, runs: await fetchEarlierRuns(instance), retryAt: 0 };
      } catch {
        earlier.retryAt = performance.now() + IDLE_MS; // the tab is of use without them
      }
      view.show(report, state, earlier.runs);
    }
  } else {
    showEmpty(...whyEmpty(instance, report));
  }
  return instance && !hasEnded(instance) ? LIVE_MS : IDLE_MS;
}

function caveat(instance, report) {
  const isRunning = isAtWork(instance, report);
  if (isRunning ? report.try < instance.try_number : !hasEnded(instance)) {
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
  if (!hasEnded(instance)) return ["No report yet", "It appears once the task is running."];
  if (!instance.try_number || !["success", "failed"].includes(instance.state)) return ["This task did not run", ""];
  const gone = "Airflow's state store no longer holds it, or the task ended before it could report.";
  return ["The report has expired", `${gone} The task's files are not affected.`];
}

/** The fields tell a subclass too, once the task has begun. */
function isOurs({ operator_name: name, rendered_fields: fields }) {
  const isNamed = /^((Repartition|Prepare|Torchrun|Predict|Publish)Operator|@task\.torchrun)$/.test(name);
  return isNamed || ("storage_conn_id" in (fields ?? {}) && ("launcher" in fields || "reuse" in fields));
}
