// Load over time, stacked, with its incidents. One shows the whole recording, and one the window.

const PALETTE = ["#4c8be0", "#f0923b", "#48b07a", "#b478dc", "#e3c23c", "#3fb8c4", "#e377ab", "#9a7b5c", "#8fb840", "#6f6fd8", "#d9604c", "#2f8a86"];
const MAX_MARKS = 400;

// Gives each layer a colour. Those of the whole recording keep theirs in every window.
function coloursOf(layers, kept = new Map()) {
  const colours = new Map();
  const named = layers.filter(({ value }) => value !== null);
  const taken = new Set(named.map(({ value }) => kept.get(value)));
  const free = [...PALETTE.slice(kept.size), ...PALETTE.slice(0, kept.size)].filter((colour) => !taken.has(colour));
  for (const { value } of named) colours.set(value, kept.get(value) ?? free.shift());
  return colours;
}

class Timeline {
  constructor(session, root, isOverview) {
    Object.assign(this, { session, isOverview, drag: null, preview: null });
    for (const part of ["scale", "plot", "marks", "axis"]) this[part] = root.querySelector(`.${part}`);
    this.plot.describe = (target, x) => (target.mark ? describeMark(target.mark) : this.describe(x));
    const onMove = (drag) => {
      this.drag = drag;
      this.draw();
    };
    onDrag(this.plot, onMove, (ends, event) => this.finishDrag(ends, event));
    if (isOverview) return;
    this.plot.addEventListener("wheel", (event) => this.turnWheel(event), { passive: false });
    onKeys(this.plot, {
      ArrowLeft: () => session.move(1, -0.25),
      ArrowRight: () => session.move(1, 0.25),
      ArrowUp: () => session.move(0.5),
      ArrowDown: () => session.move(2),
    });
  }

  get span() {
    return this.isOverview ? this.session.whole : (this.preview ?? this.session.span);
  }

  get slot() {
    return this.isOverview ? this.session.overview : this.session.load;
  }

  get key() {
    return this.session.place.get("by") === "unit" ? "unit" : "program";
  }

  timeAt(x) {
    const [since, until] = this.span;
    return since + (x / this.plot.clientWidth) * (until - since);
  }

  finishDrag(ends, { shiftKey }) {
    const [left, right] = ends.map(({ x }) => x).sort((one, other) => one - other);
    const [since, until] = this.session.span;
    if (right - left >= 3) this.session[shiftKey ? "compareWith" : "choose"]([left, right].map((x) => this.timeAt(x)));
    else if (this.isOverview) this.session.choose(this.session.moved([since, until], 1, (this.timeAt(left) - (since + until) / 2) / (until - since)));
  }

  // The bars that are at hand are stretched at once, and the source is asked when the wheel rests.
  turnWheel(event) {
    event.preventDefault();
    const pivot = this.timeAt(event.clientX - this.plot.getBoundingClientRect().left);
    this.preview = this.session.moved(this.span, 2 ** (clamp(event.deltaY, -300, 300) / 200), event.deltaX / 1000, pivot);
    this.draw();
    clearTimeout(this.timer);
    this.timer = setTimeout(() => {
      const span = this.preview;
      this.preview = null;
      this.session.choose(span);
    }, 200);
  }

  // A step at the edge of the window, or of a gap, is divided by the part of it that was recorded.
  divisorAt(time) {
    const { span, step, measure } = this.slot.value;
    const recorded = recordedTime([Math.max(time, span[0]), Math.min(time + step, span[1])], this.session.about);
    return measure.divisor(Math.max(recorded, Math.min(step, span[1] - span[0]) / 2));
  }

  describe(clientX) {
    const load = this.slot.value;
    if (!load || this.drag) return this.drag && [formatSpan(this.drag.map(({ x }) => Math.round(this.timeAt(x))).sort())];
    const time = Math.floor(this.timeAt(clientX - this.plot.getBoundingClientRect().left) / load.step) * load.step;
    const rates = load.by(this.key).map(({ name, amounts }) => [name, (amounts.get(time) ?? 0) / this.divisorAt(time)]);
    const busy = rates.filter(([, rate]) => rate).sort((one, other) => other[1] - one[1]);
    const whole = busy.length ? load.measure.rate(sumOf(busy, ([, rate]) => rate)) : "no samples";
    return [`${formatSpan([time, time + load.step])}: ${whole}`, ...busy.map(([name, rate]) => `${load.measure.rate(rate)}  ${name}`)];
  }

  draw() {
    const { session, slot, span, key } = this;
    const load = slot.value;
    const layers = load?.by(key) ?? [];
    const kept = coloursOf(session.overview.value?.by(key) ?? []);
    const colours = this.isOverview ? kept : coloursOf(layers, kept);
    const colourOf = ({ value }) => colours.get(value) ?? cssValue("other");
    const { pen, width, height } = blank(this.plot.querySelector("canvas"));
    const x = (time) => ((time - span[0]) / (span[1] - span[0])) * width;
    const top = load ? this.drawBars(pen, x, height, layers, colourOf) : 0;
    this.drawSpans(pen, x, width, height);
    drawAxis(this.axis, span);
    if (hasChanged(this, "marks", load, load?.marks.length, ...span, session.about)) this.drawMarks(span);
    if (this.isOverview) return;
    fill(this.scale, top ? load.measure.rate(top) : "");
    if (hasChanged(this, "legend", layers, session.overview.value, session.search, cssValue("other"))) this.drawLegend(layers, colourOf);
  }

  // Returns the rate at the top of the picture.
  drawBars(pen, x, height, layers, colourOf) {
    const { step } = this.slot.value;
    const divisors = new Map();
    const heights = new Map();
    const bars = layers.map((layer) =>
      [...layer.amounts].map(([time, amount]) => {
        if (!divisors.has(time)) divisors.set(time, this.divisorAt(time));
        const floor = heights.get(time) ?? 0;
        heights.set(time, floor + amount / divisors.get(time));
        return [time, floor, heights.get(time)];
      }),
    );
    const highest = Math.max(0, ...heights.values());
    const unit = 10 ** Math.floor(Math.log10(highest)) / 2;
    const top = highest && Math.ceil((1.04 * highest) / unit) * unit;
    const { search } = this.session;
    const hasHits = layers.some(({ value }) => search.finds(value));
    const snap = (pixels) => Math.round(pixels * devicePixelRatio) / devicePixelRatio;
    layers.forEach((layer, index) => {
      pen.fillStyle = colourOf(layer);
      pen.globalAlpha = this.slot.isStale || (hasHits && !search.finds(layer.value)) ? 0.3 : 1;
      for (const [time, floor, ceiling] of bars[index]) {
        const [left, right] = [time, time + step].map((edge) => snap(x(edge)));
        pen.fillRect(left, height * (1 - floor / top), Math.max(right - left, 1), (height * (floor - ceiling)) / top);
      }
    });
    pen.globalAlpha = 1;
    return top;
  }

  drawSpans(pen, x, width, height) {
    const { session } = this;
    const outline = (span, colour, label) => {
      const left = Math.min(x(span[0]), width - 3);
      const length = Math.max(x(span[1]) - left, 3);
      pen.strokeStyle = pen.fillStyle = cssValue(colour);
      pen.lineWidth = 2;
      pen.strokeRect(left, 1, length, height - 2);
      if (label && Math.min(length, left + length) > 60 && !this.isOverview) pen.fillText(label, Math.max(left, 0) + 5, 11);
    };
    if (this.isOverview) {
      pen.fillStyle = cssValue("veil");
      pen.fillRect(0, 0, Math.max(x(session.span[0]), 0), height);
      pen.fillRect(Math.max(x(session.span[1]), 0), 0, width, height);
      outline(session.span, "accent");
    } else if (session.readSpan?.[0] > session.span[0]) {
      outline(session.readSpan, "accent", "stacks");
    }
    if (session.place.baseline) outline(session.place.baseline, "baseline", "baseline");
    pen.fillStyle = cssValue("wash");
    if (this.drag) pen.fillRect(this.drag[0].x, 0, this.drag[1].x - this.drag[0].x, height);
  }

  drawMarks([since, until]) {
    const place = (time) => clamp((time - since) / (until - since), 0, 1);
    const shown = new Map(); // one of each kind for each few pixels
    for (const mark of [...this.session.gaps, ...(this.slot.value?.marks ?? [])]) {
      const key = [mark.kind, ...[mark.since, mark.until].map((time) => Math.floor(place(time) * MAX_MARKS))].join();
      if (mark.until < since || mark.since > until) continue;
      if (shown.has(key)) Object.assign(shown.get(key), { others: shown.get(key).others + 1, last: mark.until });
      else shown.set(key, { ...mark, others: 0, last: mark.until });
    }
    const made = [...shown.values()].map((mark) => {
      const box = element("div", { className: mark.kind, mark });
      box.style.left = `min(${100 * place(mark.since)}%, 100% - 3px)`;
      box.style.width = `${100 * (place(mark.until) - place(mark.since))}%`;
      if (mark.kind !== "gap") box.onclick = () => showIncident(this.session, [mark.since, mark.last], "incidents");
      return box;
    });
    fill(this.marks, made);
  }

  drawLegend(layers, colourOf) {
    const { session, key } = this;
    const whole = sumOf(layers, ({ total }) => total);
    const ranked = layers.toSorted((one, other) => (one.value === null) - (other.value === null));
    const buttons = ranked.map((layer) => {
      const swatch = element("i");
      swatch.style.background = colourOf(layer);
      const properties = {
        disabled: !layer.value,
        className: session.search.finds(layer.value) ? "match" : "",
        onclick: () => session.place.set({ [key]: session.place.get(key) !== layer.value && layer.value, pid: "", tid: "", space: "" }),
      };
      return element("button", properties, swatch, layer.name, " ", element("span", { className: "faint" }, formatShare(layer.total / whole)));
    });
    fill(byId("legend"), buttons);
  }
}

function describeMark({ kind, text, since, until, others }) {
  const title = { gap: "Nothing was recorded", loss: "Lost", crash: "Crash" }[kind];
  return [`${title}: ${formatSpan([since, until].map(Math.floor))}`, text, others && `and ${formatCount(others)} more nearby`];
}

// Zooms to an incident, with some of what led up to it.
function showIncident(session, [since, until], tab) {
  const margin = Math.max((until - since) / 4, 5 * SECOND);
  const [first, last] = session.whole;
  session.choose([Math.max(since - margin, first), Math.min(until + margin / 5, last)], { tab });
}
