// The load of one window, step by step, and the few series that its timeline tells apart.

const STEPS = [
  ...[1, 2, 5, 10, 20, 50, 100, 200, 500],
  ...[1, 2, 5, 10, 20, 30].map((count) => count * SECOND),
  ...[1, 2, 5, 10, 20, 30].map((count) => count * MINUTE),
  ...[1, 2, 3, 6, 12].map((count) => count * HOUR),
];
const MAX_BARS = 600;
const SAMPLES_A_BAR = 8; // of one busy thread. Fewer would draw a comb
const MAX_SERIES = 8;
const OTHER = "other";

function stepFor(span, about, grain) {
  const minimum = Math.max((span[1] - span[0]) / MAX_BARS, (SAMPLES_A_BAR * SECOND) / (about.frequency ?? 1000));
  return STEPS.find((step) => step >= minimum && step % grain === 0) ?? Math.ceil(minimum / DAY) * DAY;
}

// How much of a span was being recorded.
function recordedTime([since, until], about) {
  const overlap = (start, end) => Math.max(Math.min(until, end) - Math.max(since, start), 0);
  return overlap(about.since, about.until) - sumOf(about.gaps, (gap) => overlap(gap.since, gap.until));
}

class Load {
  constructor(event, span, step) {
    Object.assign(this, { span, step, series: [], cells: [], marks: [], count: 0, done: 0 });
    this.measure = new Measure(event, "seconds");
    this.stacked = new Map();
  }

  add({ series, cells, marks, done }) {
    this.series = this.series.concat(series);
    this.cells = this.cells.concat(cells);
    this.count += sumOf(cells, (cell) => cell.count);
    this.done = done;
    for (const { kind, text, pid, since_wall_ns, until_wall_ns } of marks)
      this.marks.push({ kind, text, pid, since: since_wall_ns / 1e6, until: until_wall_ns / 1e6 });
    if (this.series.length) this.measure = new Measure(this.measure.event, this.series[0].measure);
    this.stacked.clear();
  }

  // Gives the window's shortest end, in whole steps, that has at least so many samples.
  endWith(wanted) {
    const cells = this.cells.toSorted((one, other) => other.time - one.time);
    const since = cells.find(({ count }) => (wanted -= count) <= 0)?.time ?? this.span[0];
    return [Math.max(since, this.span[0]), this.span[1]];
  }

  // Gives the series by "program" or by "unit", the lowest first, each with its amount by time.
  by(key) {
    if (!this.stacked.has(key)) this.stacked.set(key, this.stack(key));
    return this.stacked.get(key);
  }

  stack(key) {
    const layers = new Map();
    const layerOf = this.series.map((series) => {
      const value = series[key] ?? "";
      const name = value || (key === "unit" ? "(no unit)" : "[unknown]");
      if (!layers.has(value)) layers.set(value, { name, value, amounts: new Map(), total: 0, peak: 0 });
      return layers.get(value);
    });
    const add = (layer, time, amount) => {
      const sum = (layer.amounts.get(time) ?? 0) + amount;
      layer.amounts.set(time, sum);
      layer.total += amount;
      layer.peak = Math.max(layer.peak, sum);
    };
    for (const { series, time, amount } of this.cells) add(layerOf[series], time, amount);

    // An incident is small in a week's total, so half are chosen for their highest step.
    const byTotal = [...layers.values()].filter((layer) => layer.total).sort((one, other) => other.total - one.total);
    const byPeak = byTotal.slice(MAX_SERIES / 2).sort((one, other) => other.peak - one.peak);
    const rest = new Set(byPeak.slice(MAX_SERIES / 2));
    const other = { name: OTHER, value: null, amounts: new Map(), total: 0, peak: 0 };
    for (const layer of rest) layer.amounts.forEach((amount, time) => add(other, time, amount));
    return [...(rest.size ? [other] : []), ...byTotal.filter((layer) => !rest.has(layer))];
  }
}
