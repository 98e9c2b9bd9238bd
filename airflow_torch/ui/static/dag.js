// On a DAG's page: asks for its trainings, and compares them.

import { fetchTrainings } from "./api.js";
import { CompareView } from "./compare.js";
import { IDLE_MS, LIVE_MS, notice, showEmpty, viewOf } from "./page.js";
import { hasEnded } from "./states.js";

export const FORBIDDEN = ["You may not see this DAG", "Ask for access to its runs and task instances."];

/** Gives the time until the next call. */
export async function refresh() {
  const began = performance.now();
  const listed = await fetchTrainings();
  if (listed.trainings.length) viewOf(CompareView).show(listed);
  else showEmpty("No trainings to compare", "The trainings of this DAG appear here once they have started.");
  const cure = "If a newer airflow-torch wrote them, upgrade the package on Airflow's API server.";
  notice.show(listed.unreadable > 0 && `Reports that cannot be read are left out: ${listed.unreadable}. ${cure}`);
  const isLive = listed.trainings.some(({ instance }) => !hasEnded(instance));
  // A long list is work for the API server, so it is asked for less often.
  return Math.max(isLive ? 2 * LIVE_MS : IDLE_MS, 30 * (performance.now() - began));
}
