// Numbers as people read them.

export const count = (number) => Math.round(number).toLocaleString("en");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const rate = (number) => (number < 100 ? number.toFixed(1) : count(number));

/** Formats a size in the server's units: a GB is 2^30 bytes. */
export function size(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(1)} GB`;
  if (bytes >= 2 ** 20 || !bytes) return `${Math.round(bytes / 2 ** 20)} MB`;
  return `${Math.ceil(bytes / 2 ** 10)} KB`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  return seconds < 120 ? `${Math.round(seconds)} s` : `${Math.round(seconds / 60)} min`;
}

export const padded = (number, digits = 2) => String(Math.floor(number)).padStart(digits, "0");

export function clock(seconds) {
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  return `${hours ? `${hours}:${padded(minutes)}` : minutes}:${padded(seconds % 60)}`;
}
