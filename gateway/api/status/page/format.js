// Numbers and times, as the page writes them.

export const NONE = "–";

export const exact = new Intl.NumberFormat("en").format;
export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 }).format;

export const plural = (count, noun) => `${exact(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);

/** Rounded down, so that 100% means all. */
export const percent = (share) => (share == null ? NONE : `${Math.floor(share * 100 + 1e-9)}%`);

export function latency(ms) {
  if (ms == null) return NONE;
  return ms < 995 ? `${short(ms)} ms` : `${short(ms / 1000)} s`;
}

export function duration(seconds) {
  const s = Math.max(0, Math.floor(seconds));
  if (s < 60) return `${s} s`;
  if (s < 3600) return `${Math.floor(s / 60)} min ${s % 60} s`;
  if (s < 86400) return `${Math.floor(s / 3600)} h ${Math.floor(s / 60) % 60} min`;
  return `${Math.floor(s / 86400)} d ${Math.floor(s / 3600) % 24} h`;
}

export function clock(unixTime, timeStyle = "short") {
  return new Date(unixTime * 1000).toLocaleTimeString([], { timeStyle });
}

/** The day in UTC, as `GET /usage` writes it. */
export const utcDay = (unixTime) => new Date(unixTime * 1000).toISOString().slice(0, 10);
