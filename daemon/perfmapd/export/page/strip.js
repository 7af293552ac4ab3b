// Periods over time, and the choice of a window. A window is two buckets, the second excluded.

class Strip {
  constructor(data, onChoice) {
    Object.assign(this, { data, onChoice, window: [0, data.buckets] });
    const byBucket = (cells) =>
      Array.from({ length: data.buckets }, (_, bucket) =>
        cells
          .subarray(data.bucketStarts[bucket], data.bucketStarts[bucket + 1])
          .reduce((sum, more) => sum + more, 0),
      );
    this.counts = byBucket(data.cellCounts);
    this.periods = byBucket(data.cellPeriods);
    onDrag(byId("strip"), "X", (low, high, hasEnded) => {
      const isClick = hasEnded && high - low < 0.002;
      this.choose(isClick ? 0 : low, isClick ? 1 : high, hasEnded);
    });
    const typed = (id, usual) => (byId(id).value ? byId(id).value / data.seconds : usual);
    for (const id of ["since", "until"])
      byId(id).addEventListener("change", () => this.choose(typed("since", 0), typed("until", 1)));
    byId("all-time").addEventListener("click", () => this.choose(0, 1));
  }

  choose(low, high, isFinal = true) {
    const { buckets, seconds } = this.data;
    const first = clamp(Math.round(low * buckets), 0, buckets - 1);
    this.window = [first, clamp(Math.round(high * buckets), first + 1, buckets)];
    [byId("since").value, byId("until").value] = this.window.map(
      (bucket) => +((bucket / buckets) * seconds).toPrecision(5),
    );
    const within = (cells) => cells.slice(...this.window).reduce((sum, more) => sum + more, 0);
    byId("chosen").textContent = spellAmount(this.data, within(this.counts), within(this.periods));
    this.draw();
    if (isFinal) this.onChoice(this.window);
  }

  draw() {
    const { pen, width, height } = blank(byId("strip"));
    const [first, end] = this.window;
    const step = width / this.data.buckets;
    // A few samples a bucket would draw a comb, so each bar is of some buckets.
    const run = [1, 2, 4, 6, 12].find((n) => (n * this.data.samples) / this.data.buckets >= 8) ?? 12;
    const bars = [];
    this.periods.forEach((period, at) => (bars[(at / run) | 0] = (bars[(at / run) | 0] ?? 0) + period));
    const scale = (height - 4) / Math.max(...bars, 1);
    pen.fillStyle = "#dbe7f9";
    pen.fillRect(first * step, 0, (end - first) * step, height);
    this.counts.forEach((_, at) => {
      pen.fillStyle = at >= first && at < end ? "#5b8fdc" : "#b8c0ca";
      pen.fillRect(Math.floor(at * step), height, Math.ceil(step), -bars[(at / run) | 0] * scale);
    });
  }
}
