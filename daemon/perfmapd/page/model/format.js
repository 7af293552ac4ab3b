// Writes and reads numbers, names and clock times. A time is in milliseconds since 1970.

const [SECOND, MINUTE, HOUR, DAY] = [1e3, 60e3, 3600e3, 86400e3];

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const sumOf = (items, valueOf) => items.reduce((sum, item) => sum + valueOf(item), 0);

const formatCount = (count) => count.toLocaleString("en");
const formatShare = (share) => `${(100 * share).toFixed(1)}%`;
const formatNumber = (number) => (+number.toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 6 });
const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

function formatBytes(bytes) {
  const power = clamp(Math.floor(Math.log2(Math.abs(bytes) || 1) / 10), 0, 5);
  return `${+(bytes / 1024 ** power).toPrecision(4)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

function formatDuration(ms) {
  const units = [[DAY, "d"], [HOUR, "h"], [MINUTE, "min"], [SECOND, "s"]];
  const [size, unit] = units.find(([size]) => ms >= size) ?? [1, "ms"];
  return `${formatNumber(ms / size)} ${unit}`;
}

// Names come from any process, and must not break a line or turn the text that follows around.
function printable(text) {
  return String(text).replace(/[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

const lastPart = (path) => path.slice(path.lastIndexOf("/") + 1);

// Code with no name goes by where it is, as in the other exports.
function nameOf({ symbol, label, path, kind }) {
  if (symbol || label) return symbol || label;
  const binary = kind === "jit" ? "[unnamed JIT code]" : path === null ? "[unknown]" : lastPart(path) || "[anonymous]";
  return binary.startsWith("[") ? binary : `[${binary}]`;
}

const zoneOffset = (time) => -new Date(time).getTimezoneOffset() * MINUTE;
const formatStamp = (time) => new Date(time + zoneOffset(time)).toISOString().slice(0, 23).replace("T", " ");

function formatExactly(nanoseconds) {
  return formatStamp(Number(BigInt(nanoseconds) / 1000000n)) + nanoseconds.slice(-6);
}

function formatSpan([since, until]) {
  const [first, last] = [since, until].map((time) => formatStamp(time).replace(/\.000$/, ""));
  return since === until ? first : `${first} to ${first.slice(0, 10) === last.slice(0, 10) ? last.slice(11) : last}`;
}

// A time of day alone is the latest such time by `latest`. Gives NaN for what is no time.
function readStamp(text, latest) {
  const clock = /^(\d?\d):(\d\d)(?::(\d\d(?:\.\d+)?))?$/.exec(text.trim());
  if (!clock) {
    const stamp = text.trim().replace(/^(\d{4}-\d\d-\d\d)$/, "$1 00:00").replace(/ +/, "T");
    return /^\d{4}-\d\d-\d\dT/.test(stamp) ? Date.parse(stamp) : NaN;
  }
  const [hours, minutes, seconds] = clock.slice(1).map((part) => +(part ?? 0));
  if (hours > 23 || minutes > 59 || seconds >= 60) return NaN;
  const date = new Date(latest);
  date.setHours(hours, minutes, 0, Math.round(seconds * SECOND));
  if (date > latest) date.setDate(date.getDate() - 1);
  return +date;
}

// How the amounts of one event read. An amount is in seconds, in bytes, or a count of events.
class Measure {
  constructor(event, kind) {
    this.event = event;
    this.kind = kind;
    this.isOfWaits = event === "off-cpu" || event === "wall";
    this.isLevel = event === "live-bytes";
    this.rateUnit = kind === "seconds" ? (this.isOfWaits ? "threads" : "cores") : "/s";
  }

  amount(amount) {
    if (this.kind === "bytes") return formatBytes(amount);
    return this.kind === "seconds" ? `${formatNumber(amount)} s` : `${formatNumber(amount)} ${this.event}`;
  }

  // Waits and mappings differ in size, so a count of them says nothing.
  both(count, amount) {
    if (this.isOfWaits || this.kind === "bytes") return this.amount(amount);
    return `${counted(count, "sample")}, ${this.amount(amount)}`;
  }

  // What an amount is divided by, for windows of different lengths to be compared.
  divisor(ms) {
    return this.isLevel ? 1 : Math.max(ms, 1e-3) / SECOND;
  }

  bareRate(rate) {
    return this.kind === "bytes" ? formatBytes(rate) : this.kind === "seconds" ? rate.toFixed(3) : formatNumber(rate);
  }

  rate(rate) {
    if (this.kind === "bytes") return formatBytes(rate) + (this.isLevel ? "" : "/s");
    return `${formatNumber(rate)} ${this.rateUnit}`;
  }
}
