// Airflow's own REST API, with the login cookie of the page around this one.

const KEY = "airflow_torch";
const EARLIER_RUNS = 3;
const api = new URL("../api/v2/", location.href);
const query = new URLSearchParams(location.search);
const [dag, run, task] = ["dag", "run", "task"].map((name) => encodeURIComponent(query.get(name)));
// Airflow leaves the placeholder as it is for a task that is not mapped.
const mapIndex = /^\d+$/.test(query.get("map")) ? Number(query.get("map")) : -1;

export class ApiError extends Error {
  constructor(status) {
    super(`Airflow answered with status ${status}`);
    this.status = status;
  }
}

async function get(path) {
  const response = await fetch(new URL(path, api), { cache: "no-store", signal: AbortSignal.timeout(60_000) });
  if (response.status === 404) return null;
  if (!response.ok) throw new ApiError(response.status);
  return response.json();
}

const instancePath = (runId) => `dags/${dag}/dagRuns/${runId}/taskInstances/${task}`;

export function fetchInstance() {
  return get(instancePath(run) + (mapIndex < 0 ? "" : `/${mapIndex}`));
}

export async function fetchReport(runId = run) {
  return (await get(`${instancePath(runId)}/state-store/${KEY}?map_index=${mapIndex}`))?.value ?? null;
}

/** While a task is deferred, its trigger keeps the report in an XCom. */
export async function fetchDeferredReport() {
  const entry = await get(`${instancePath(run)}/xcomEntries/${KEY}?map_index=${mapIndex}`).catch(() => null);
  return entry?.value?.version ? entry.value : null;
}

/** The same task in the DAG runs before this one, the latest first; only those with curves. */
export async function fetchEarlierRuns(instance) {
  const filter = new URLSearchParams({
    task_id: instance.task_id,
    map_index: mapIndex,
    run_after_lte: instance.run_after,
    order_by: "-run_after",
    limit: 2 * EARLIER_RUNS + 1,
  });
  const listed = await get(`dags/${dag}/dagRuns/~/taskInstances?${filter}`);
  const others = (listed?.task_instances ?? []).filter((other) => other.dag_run_id !== instance.dag_run_id);
  const runs = await Promise.all(
    others.map(async ({ dag_run_id: name }) => ({ name, report: await fetchReport(encodeURIComponent(name)) })),
  );
  return runs.filter(({ report }) => report?.curves?.length).slice(0, EARLIER_RUNS);
}
