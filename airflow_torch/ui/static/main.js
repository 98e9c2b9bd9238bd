// Refreshes the frame again and again, and says so when it cannot.

import { ownTask } from "./api.js";
import { IDLE_MS, LIVE_MS, notice, repaint, showEmpty } from "./page.js";
import { followTheme } from "./theme.js";

followTheme(repaint);
// Every script loads now, so that none can fail later, or be of another version after an upgrade.
const { FORBIDDEN, refresh } = await import(ownTask ? "./task.js" : "./dag.js");

function showError(error) {
  if (error.status === 401) showEmpty("You are not logged in", "Reload Airflow's page to log in.");
  else if (error.status === 403) showEmpty(...FORBIDDEN);
  else notice.show(`This page could not be updated, and will try again. ${error.message}.`);
  return error.status < 500 ? IDLE_MS : 2 * LIVE_MS;
}

async function follow() {
  setTimeout(follow, document.hidden ? LIVE_MS : await refresh().catch(showError));
}

follow();
