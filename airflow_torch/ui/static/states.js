// What a report's state means, beside that of its task instance.

export const hasEnded = ({ state }) => ["success", "failed", "skipped", "upstream_failed", "removed"].includes(state);

/** After its trigger has fired, a deferred task is scheduled and queued again within the same try. */
export function isAtWork(instance, report) {
  const wakes = ["scheduled", "queued"].includes(instance.state) && report.try === instance.try_number;
  return wakes || ["running", "deferred"].includes(instance.state);
}

/** A task that was killed leaves a report that says "running" for ever. */
export function isCutShort(instance, report) {
  return report.state === "running" && !(report.try === instance.try_number && isAtWork(instance, report));
}
