export const count = (number) => Math.round(number).toLocaleString("en-US");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const sum = (byName) => Object.values(byName ?? {}).reduce((total, number) => total + number, 0);

export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);

export const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumFractionDigits: 3 }).format;

export const signed = new Intl.NumberFormat("en-US", { signDisplay: "exceptZero", minimumFractionDigits: 2, maximumFractionDigits: 2 }).format;

export function value(number, digits = 4) {
  if (number == null) return "not finite";
  const size = Math.abs(number);
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) {
    return Number(number.toPrecision(digits)).toExponential();
  }
  return size >= 10 ** digits ? count(number) : String(Number(number.toPrecision(digits)));
}

export function bytes(size) {
  const power = Math.min(Math.max(0, Math.floor(Math.log2(size) / 10)), 5);
  return `${Number((size / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export function duration(exact) {
  const seconds = Math.round(exact);
  if (exact > 0 && exact < 0.1) return "<0.1 s";
  if (exact < 10) return `${Number(exact.toFixed(1))} s`;
  if (seconds < 60) return `${seconds} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}
