// Airflow's own REST API and our one route, with the login cookie of the page around this one.

const KEY = "airflow_torch";
const query = new URLSearchParams(location.search);
const dag = encodeURIComponent(query.get("dag"));

export const dagId = query.get("dag");

/** The task instance whose tab this is, and null on a DAG's page. */
export const ownTask = query.has("task")
  ? {
      run_id: query.get("run"),
      task_id: query.get("task"),
      // Airflow leaves the placeholder as it is for a task that is not mapped.
      map_index: /^\d+$/.test(query.get("map")) ? Number(query.get("map")) : -1,
    }
  : null;

export class ApiError extends Error {
  constructor(status) {
    super(`Airflow answered with status ${status}`);
    this.status = status;
  }
}

async function get(path) {
  const response = await fetch(path, { cache: "no-store", signal: AbortSignal.timeout(60_000) });
  if (response.status === 404) return null;
  if (!response.ok) throw new ApiError(response.status);
  return response.json();
}

function instancePath({ run_id: run, task_id: task }) {
  return `../api/v2/dags/${dag}/dagRuns/${encodeURIComponent(run)}/taskInstances/${encodeURIComponent(task)}`;
}

export function fetchInstance(task) {
  return get(instancePath(task) + (task.map_index < 0 ? "" : `/${task.map_index}`));
}

export async function fetchReport(task) {
  return (await get(`${instancePath(task)}/state-store/${KEY}?map_index=${task.map_index}`))?.value ?? null;
}

/** While a task is deferred, its trigger keeps the report in an XCom. */
export async function fetchDeferredReport(task) {
  const entry = await get(`${instancePath(task)}/xcomEntries/${KEY}?map_index=${task.map_index}`).catch(() => null);
  return entry?.value?.version ? entry.value : null;
}

/** The whole report of one of the listed trainings. */
export async function fetchListedReport(training) {
  return (training.is_deferred && (await fetchDeferredReport(training))) || fetchReport(training);
}

/** See ui/trainings.py. */
export async function fetchTrainings(filter = {}) {
  const listed = await get(`api/dags/${dag}/trainings?${new URLSearchParams(filter)}`);
  if (!listed) throw new ApiError(404);
  return listed;
}

/** The address, in Airflow's UI, of a task instance's tab. */
export function tabPath({ run_id: run, task_id: task, map_index: index }) {
  // As Airflow writes a run id, or it does not mark the tab as the open one.
  const runPart = encodeURIComponent(run).replace(/%3A|%2B/g, decodeURIComponent);
  const instance = `runs/${runPart}/tasks/${encodeURIComponent(task)}`;
  return new URL(`../dags/${dag}/${instance}${index < 0 ? "" : `/mapped/${index}`}/plugin/torch`, location.href).pathname;
}
