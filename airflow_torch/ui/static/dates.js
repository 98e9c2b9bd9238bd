// Dates as short as tells them apart, in the time zone that the viewer chose in Airflow.

export const timeZone = chosenZone();

function chosenZone() {
  try {
    const timeZone = JSON.parse(localStorage.getItem("timezone")) ?? undefined;
    return new Intl.DateTimeFormat("en-GB", { timeZone }).resolvedOptions().timeZone;
  } catch {
    return undefined;
  }
}

export function dateFormat(parts) {
  return new Intl.DateTimeFormat("en-GB", { timeZone, ...parts }).format;
}

/** One format for all of `times`, which are in milliseconds. */
export function formatFor(times) {
  const distinct = [...new Set(times)];
  const [yearOf, clockOf] = [dateFormat({ year: "numeric" }), dateFormat({ timeStyle: "medium" })];
  const thisYear = yearOf(Date.now());
  const day = { day: "numeric", month: "short", ...(distinct.some((time) => yearOf(time) !== thisYear) && { year: "numeric" }) };
  const minute = { ...day, hour: "2-digit", minute: "2-digit" };
  const someShare = (span) => new Set(distinct.map((time) => Math.floor(time / span))).size < distinct.length;
  if (someShare(60_000)) return dateFormat({ ...minute, second: "2-digit", ...(someShare(1000) && { fractionalSecondDigits: 3 }) });
  const clocks = new Set(distinct.map((time) => clockOf(time)));
  const isDaily = clocks.size === 1 && (distinct.length > 1 || clocks.has("00:00:00"));
  return dateFormat(isDaily ? day : minute);
}
