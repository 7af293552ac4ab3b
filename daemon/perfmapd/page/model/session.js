// Asks the source for whatever the place needs, and holds the answers.

const MANY_SAMPLES = 2e6; // whose stacks take seconds to read
const FEW_SAMPLES = 3e4;
const STORED_STEP = 10 * SECOND; // of the sums that the recorder keeps
const SHORTEST_SPAN = 10;
const FILTERS = ["program", "pid", "tid", "unit", "container"];

// One question at a time. A new one cancels the last, and the same one is not asked twice.
class Slot {
  constructor(onChange) {
    Object.assign(this, { onChange, key: null, value: null, notes: [], error: null, isBusy: false });
  }

  // `fetch` is given a signal, and a function with which to show a value, or each part of one.
  // What has been shown stays during a `refresh`, until the new answer is whole.
  want(question, fetch, refresh = false) {
    const key = JSON.stringify(question);
    if (key === this.key) return;
    this.controller?.abort();
    const { signal } = (this.controller = new AbortController());
    Object.assign(this, { key, isBusy: question !== null, isStale: !refresh && question !== null, error: null });
    if (question === null) Object.assign(this, { value: null, notes: [] });
    else this.run(fetch, signal, refresh);
  }

  // Shows another's answer to the same question. Only a whole one spares it from asking later.
  copy({ key, value, notes, error, isBusy, isStale }) {
    if (key === this.key && !this.isBusy) return;
    this.controller?.abort();
    Object.assign(this, { key: isBusy ? null : key, notes, error, isBusy: false, isStale: false }, !isStale && { value });
  }

  async run(fetch, signal, refresh) {
    let value = null;
    let due = performance.now() + 300;
    const show = (part) => {
      value = part;
      if (refresh || signal.aborted || performance.now() < due) return;
      const began = performance.now();
      Object.assign(this, { value, notes: [], isStale: false });
      this.onChange();
      due = performance.now() + Math.max(300, 5 * (performance.now() - began));
    };
    const outcome = await fetch(signal, show).then(
      (notes) => ({ value, notes: notes ?? [] }),
      (error) => ({ value: null, notes: [], error: error.message }),
    );
    if (signal.aborted) return;
    Object.assign(this, outcome, { isBusy: false, isStale: false });
    this.onChange();
  }
}

class Session {
  constructor(source, about, onChange) {
    Object.assign(this, { source, about, onChange, failure: null, isRefreshing: false });
    this.place = new Place(() => {
      this.isRefreshing = false;
      this.changed();
    });
    const names = ["overview", "load", "tail", "stacks", "baseline", "space", "origin", "crashes", "text"];
    this.slots = names.map((name) => (this[name] = new Slot(() => this.changed())));
  }

  changed() {
    this.ask();
    this.onChange();
  }

  get isBusy() {
    return this.slots.some((slot) => slot.isBusy);
  }

  get isLive() {
    return this.about.recording && +this.place.get("live") > 0;
  }

  get whole() {
    const { grain } = this.source;
    const since = Math.floor(this.about.since / grain) * grain;
    return [since, Math.max(Math.ceil(this.about.until / grain) * grain, since + grain)];
  }

  get span() {
    const [first, last] = this.whole;
    if (+this.place.get("live") > 0) return [last - Math.ceil(this.place.get("live")), last];
    const [since, until] = [this.place.time("since") ?? first, this.place.time("until") ?? last];
    return since < until ? [since, until] : [first, last];
  }

  get event() {
    const { events } = this.about;
    return (this.source.isExport ? "" : this.place.get("event")) || events[0].name;
  }

  get measure() {
    const known = this.load.value?.measure;
    return known?.event === this.event ? known : new Measure(this.event, "seconds");
  }

  get search() {
    if (this.lastSearch?.text !== this.place.get("search").trim()) this.lastSearch = new Search(this.place.get("search"));
    return this.lastSearch;
  }

  snapped([since, until]) {
    const { grain } = this.source;
    since = Math.round(since / grain) * grain;
    return [since, Math.max(Math.round(until / grain) * grain, since + Math.max(grain, SHORTEST_SPAN))];
  }

  choose(span, more = {}, replaces = false) {
    const [since, until] = span ? this.snapped(span).map(Place.stamp) : [];
    this.place.set({ since, until, live: "", whole: "", ...more }, replaces);
  }

  // Gives a span that has been scaled about one of its times and then moved, within the recording.
  moved([since, until], scale, shift = 0, pivot = (since + until) / 2) {
    const [first, last] = this.whole;
    const length = clamp((until - since) * scale, SHORTEST_SPAN, last - first);
    const start = clamp(pivot - (pivot - since) * (length / (until - since)) + shift * length, first, last - length);
    return [start, start + length];
  }

  move(scale, shift = 0) {
    const span = this.moved(this.span, scale, shift);
    if (this.isLive && !shift) this.place.set({ live: Math.ceil(span[1] - span[0]) });
    else this.choose(span);
  }

  compareWith(span) {
    this.place.set({ base: span && this.snapped(span).map(Place.stamp).join(".."), sort: "" });
  }

  // A span that reaches an end of a finished recording is left open there, for its stragglers.
  query(span, hasFilters = true) {
    const [first, last] = this.whole;
    const filters = hasFilters ? FILTERS.map((key) => [key, this.place.get(key) || undefined]) : [];
    const isToEnd = span[1] === last && !this.about.recording;
    return {
      span: [span[0] === first ? null : span[0], isToEnd ? null : span[1]],
      event: hasFilters ? this.event : this.about.events[0].name,
      ...Object.fromEntries(filters),
    };
  }

  // Whether the window has too many samples to read unasked, or null until its load has shown that.
  get isLong() {
    const { load, place, about } = this;
    const mayBeLong = about.samples > MANY_SAMPLES && !this.source.isExport;
    if (!mayBeLong || place.get("whole") || place.baseline || load.error) return false;
    return load.isBusy ? null : load.value.count > MANY_SAMPLES;
  }

  // The part of the window whose stacks are read, or null until that is known. `tail` is the load
  // of a long window's end, in shorter steps.
  get readSpan() {
    const { isLong, tail } = this;
    if (isLong === false || tail.error) return this.span;
    return isLong && !tail.isBusy ? (tail.value?.endWith(FEW_SAMPLES) ?? null) : null;
  }

  get tree() {
    const [stacks, baseline] = [this.stacks.value, this.baseline.value];
    const parts = [stacks, stacks?.totals.length, baseline, baseline?.totals.length, !this.place.get("flat")];
    if (parts.some((part, index) => part !== this.treeParts?.[index])) {
      this.treeParts = parts;
      this.lastTree = stacks && new CallTree(stacks, baseline, parts[4]);
    }
    return this.lastTree;
  }

  get chosenFunction() {
    return this.tree?.find(this.place.get("function"), this.place.get("path"));
  }

  chooseFunction(chosen, more = {}, replaces = false) {
    const isFunction = chosen && chosen.kind !== "process";
    this.place.set({ function: isFunction && chosen.name, path: isFunction && chosen.path, ...more }, replaces);
  }

  // Gives an amount of the window, or of the baseline, in a form in which the two can be compared.
  rate(amount, isBase = false) {
    return amount / this.measure.divisor(recordedTime((isBase ? this.baseline : this.stacks).value.span, this.about));
  }

  // The processes that have samples in the window, the busiest first.
  get processes() {
    const found = new Map();
    for (const thread of this.stacks.value?.threads ?? []) {
      const known = found.get(thread.pid);
      if (thread.amount) found.set(thread.pid, { ...(known?.amount > thread.amount ? known : thread), sum: (known?.sum ?? 0) + thread.amount });
    }
    return [...found.values()].sort((one, other) => other.sum - one.sum);
  }

  get spacePid() {
    return +this.place.get("space") || +this.place.get("pid") || this.processes[0]?.pid;
  }

  get chosenBox() {
    return this.space.value?.boxes.find((box) => boxId(box) === this.place.get("box"));
  }

  get gaps() {
    return this.about.gaps.map((gap) => ({ ...gap, kind: "gap" }));
  }

  get incidents() {
    const [since, until] = this.span;
    const all = [...this.gaps, ...(this.load.value?.marks ?? [])];
    return all.filter((mark) => mark.until >= since && mark.since <= until).sort((one, other) => one.since - other.since);
  }

  ask() {
    const { source, place, isRefreshing: refresh } = this;
    const wantLoad = (slot, span, query, shortestStep = 0) => {
      const step = Math.max(stepFor(span, this.about, source.grain), shortestStep);
      const fetch = (signal, show) => {
        const load = new Load(query.event, span, step);
        return source.load(query, step, signal, (row) => (load.add(row), show(load)));
      };
      slot.want([query, step], fetch, refresh);
    };
    const wantStacks = (slot, span) => {
      const fetch = (signal, show) => {
        const stacks = new Stacks(span);
        show(stacks);
        return source.stacks(this.query(span), signal, (slice) => (stacks.add(slice), show(stacks)));
      };
      slot.want(span && this.query(span), fetch, refresh);
    };
    const wantOne = (slot, question, fetch) => slot.want(question || null, async (signal, show) => show(await fetch(signal)), refresh);

    wantLoad(this.load, this.span, this.query(this.span));
    this.overviewSpan ??= this.whole;
    const ofWhole = this.query(this.overviewSpan, false);
    const isTheSame = this.load.key === JSON.stringify([ofWhole, stepFor(this.overviewSpan, this.about, source.grain)]);
    if (isTheSame) this.overview.copy(this.load);
    else wantLoad(this.overview, this.overviewSpan, ofWhole);
    const end = this.isLong && this.load.value.endWith(FEW_SAMPLES);
    if (end) wantLoad(this.tail, end, this.query(end), STORED_STEP);
    else this.tail.want(null);
    const { readSpan } = this;
    if (readSpan) wantStacks(this.stacks, readSpan);
    else this.stacks.isStale ||= !refresh;
    wantStacks(this.baseline, place.baseline);
    if (!readSpan || this.stacks.isBusy) return;

    const [tab, query, pid, chosen] = [place.get("tab"), this.query(readSpan), this.spacePid, this.chosenFunction];
    const hasData = Boolean(place.get("data"));
    wantOne(this.space, tab === "space" && pid && [query.span, query.event, pid, hasData], (signal) => source.space(query, pid, hasData, signal));
    const box = this.chosenBox;
    wantOne(this.origin, box && !box.begunBy && box.kind !== "function" && [pid, boxId(box)], (signal) => source.origin(pid, box, signal));
    const hasCrashes = tab === "incidents" && this.incidents.some(({ kind }) => kind === "crash");
    wantOne(this.crashes, hasCrashes && this.query(this.span), (signal) => source.crashes(this.query(this.span), signal));
    const needsText = !tab && place.get("detail") === "source" && chosen?.files.size;
    wantOne(this.text, needsText && [query, chosen.key], (signal) => source.sourceText(query, chosen, signal));
  }

  // Learns how far the recording has got. A window of all of it stays as it is, unless it is live.
  async catchUp() {
    try {
      const about = await this.source.about();
      this.failure = null;
      if (this.place.get("until") || this.place.get("live") || !about.recording) this.about = about;
    } catch (error) {
      this.failure = error.message;
    }
    const [since, until] = this.overviewSpan;
    if (this.whole[1] - until > (until - since) / MAX_BARS || !this.about.recording) this.overviewSpan = this.whole;
    this.isRefreshing = true;
    this.changed();
  }
}

const boxId = ({ start, end, sinceNs, kind }) => `${kind[0]}${start}-${end}@${sinceNs}`;
