// One process's address space. Time runs to the right, in line with the timeline, and addresses upwards.

class Space {
  constructor(session) {
    const { place } = (this.session = session);
    Object.assign(this, { area: byId("space-window"), drawn: [], points: [], drag: null });
    byId("space-process").onchange = ({ target }) => place.set({ space: target.value, heights: "", box: "" });
    byId("data-mappings").onchange = ({ target }) => place.set({ data: target.checked, heights: "" });
    byId("data-label").hidden = session.source.isExport;
    byId("all-space").onclick = () => place.set({ heights: "" });
    this.area.describe = (target, x, y) => this.describe(x, y);
    const onMove = (drag) => {
      this.drag = drag;
      this.paint();
    };
    onDrag(this.area, onMove, (ends) => this.finishDrag(ends));
    const step = (by) => () => {
      const boxes = this.inWindow.sort((one, other) => one.floor - other.floor || one.since - other.since);
      if (boxes.length) this.reveal(boxes.at((boxes.indexOf(session.chosenBox) + by) % boxes.length), true);
    };
    onKeys(this.area, { ArrowUp: step(1), ArrowRight: step(1), ArrowDown: step(-1), ArrowLeft: step(-1) });
  }

  get heights() {
    const [low, high] = this.session.place.get("heights").split("~").map(Number);
    return low < high ? [low, high] : [0, 1];
  }

  get inWindow() {
    const [since, until] = this.session.span;
    return this.session.space.value?.boxes.filter((box) => box.until > since && box.since < until) ?? [];
  }

  get hits() {
    const { search } = this.session;
    return search.isOn ? this.inWindow.filter((box) => search.findsMapping(box)) : [];
  }

  // Chooses a box, and zooms if it cannot be seen.
  reveal(box, replaces = false) {
    const [low, high] = this.heights;
    const size = box.ceiling - box.floor;
    const isSeen = box.floor >= low && box.ceiling <= high && size * this.area.clientHeight >= 4 * (high - low);
    const around = [Math.max(box.floor - 6 * size, 0), Math.min(box.ceiling + 6 * size, 1)];
    this.session.place.set({ box: boxId(box), ...(!isSeen && { heights: around.join("~") }) }, replaces);
  }

  finishDrag([from, to]) {
    const { session } = this;
    const [across, down] = [Math.abs(to.x - from.x), Math.abs(to.y - from.y)];
    const rising = (pair) => pair.sort((one, other) => one - other);
    const heights = rising([from, to].map(({ y }) => this.scales.levelAt(y))).join("~");
    const box = this.boxesAt(to).at(-1);
    if (across >= 12) session.choose(rising([from, to].map(({ x }) => this.scales.timeAt(x))), { space: session.spacePid, ...(!session.source.isExport && { heights: "" }) });
    else if (down >= 4) session.place.set({ heights });
    else session.place.set({ box: box && boxId(box) });
  }

  boxesAt({ x, y }) {
    const under = this.drawn.filter(({ left, right, top, bottom }) => left - 1 <= x && x <= right + 1 && top <= y && y <= bottom + 1);
    return under.map(({ box }) => box);
  }

  facts(box) {
    const [since, until] = this.session.span;
    let count = 0;
    for (let at = 0; at < box.hits.length; at += 2) if (box.hits[at] >= since && box.hits[at] < until) count += box.hits[at + 1];
    const size = formatBytes(Number(BigInt(box.end) - BigInt(box.start)));
    const samples = this.session.space.value.hasSamples ? `, ${counted(count, "sample")} in the window` : "";
    const [first, last] = [box.sinceNs, box.untilNs].map(formatExactly);
    const times = box.kind === "function"
      ? [`had this name from ${first}`, `at least until ${last}`]
      : [box.begun ? `began ${first}` : `was already there at ${first}`, box.ended ? `ended ${last}` : `had not ended by ${last}`];
    return [`${box.start}-${box.end} ${box.perms}`, size + samples, ...times, !box.exact && "The map was not exact then, so these times may be late."];
  }

  describe(clientX, clientY) {
    const { left, top } = this.area.getBoundingClientRect();
    const [x, y] = [clientX - left, clientY - top];
    const space = this.session.space.value;
    const [box, holder] = this.boxesAt({ x, y }).reverse();
    if (!space || this.drag) return [];
    const point = this.points.find((point) => Math.hypot(point.x - x, point.y - y) < 3);
    const maker = box?.begunBy && space.stacks[box.begunBy].slice(0, 5);
    return [
      ...(box ? [box.name, holder && `in ${holder.name}`, ...this.facts(box)] : []),
      ...(maker ? ["mapped by", ...maker.map((line) => `  ${line}`)] : []),
      point && `a sample in ${nameOf(space.frames[point.frame])}`,
    ];
  }

  draw() {
    const { session } = this;
    const { place, space, processes, spacePid } = session;
    const options = processes.slice(0, MAX_OPTIONS).map(({ pid, program }) => [String(pid), `${program ?? "?"} (${pid})`]);
    setOptions(byId("space-process"), options, String(spacePid ?? ""));
    byId("data-mappings").checked = Boolean(place.get("data"));
    byId("all-space").disabled = !place.get("heights");
    const problem = this.problem();
    byId("space-empty").hidden = !problem;
    fill(byId("space-empty"), paragraphs(problem ?? []));
    drawAxis(document.querySelector("#space .axis"), session.span);
    this.drawMapping();
    this.paint();
    const { boxes, boxCount, points, pointCount } = space.value ?? {};
    const isThinned = boxes && (boxes.length < boxCount || points.length < pointCount);
    const thinning = isThinned ? `, from ${formatCount(boxes.length)} of ${formatCount(boxCount)} and ${formatCount(points.length)} of ${formatCount(pointCount)}` : "";
    fill(byId("drawn"), boxes && `${counted(this.drawn.length, "rectangle")}, ${counted(this.points.length, "point")}${thinning}`);
  }

  problem() {
    const { space, stacks, spacePid } = this.session;
    if (space.error) return [space.error];
    if (!spacePid && !stacks.isBusy && !stacks.isStale) return whyEmpty(this.session);
    const isEmpty = space.value && !space.isBusy && !this.inWindow.length;
    return isEmpty ? [`Process ${spacePid} has no mappings in this window. It is a kernel thread, or was not running.`] : null;
  }

  drawMapping() {
    const { chosenBox: box, space, origin, span, place, about } = this.session;
    const area = byId("mapping");
    area.hidden = !box;
    if (!box || !hasChanged(this, "mapping", box, origin.value, origin.isStale, ...span)) return;
    const [range, ...facts] = this.facts(box).filter(Boolean);
    const earlier = origin.isStale ? null : origin.value;
    const stack = (title, lines, absence) => element("div", {}, element("h3", {}, title), lines?.length ? codeLines(lines) : element("p", { className: "faint" }, absence));
    const noStack = about.hasMapStacks ? "No stack was taken, or it is outside what this page holds." : "Stacks of mappings were not recorded.";
    const close = element("button", { className: "quiet", ariaLabel: "Close", onclick: () => place.set({ box: "" }) }, "×");
    const title = element("div", { className: "bar" }, element("h2", {}, box.name), copyButton("Copy name", box.name), copyButton("Copy address", box.start), close);
    fill(
      area,
      element("div", {}, title, element("code", {}, range), paragraphs(facts)),
      box.kind !== "function" && stack("Mapped by", box.begunBy ? space.value.stacks[box.begunBy] : earlier?.stack, noStack),
      box.ended && stack("Ended by", space.value.stacks[box.endedBy], "Its process ended, or no stack was taken."),
    );
  }

  layOut(width, height) {
    const [[since, until], [low, high]] = [this.session.span, this.heights];
    const gutter = parseFloat(cssValue("gutter"));
    const x = (time) => gutter + ((time - since) / (until - since)) * (width - gutter);
    const y = (level) => ((high - level) / (high - low)) * height;
    this.scales = {
      gutter,
      timeAt: (pixels) => since + (Math.max(pixels - gutter, 0) / (width - gutter)) * (until - since),
      levelAt: (pixels) => high - (pixels / height) * (high - low),
    };
    this.drawn = this.inWindow
      .filter(({ floor, ceiling }) => ceiling >= low && floor <= high)
      .sort((one, other) => (one.kind === "function") - (other.kind === "function"))
      .map((box) => {
        const [left, right] = [box.since, box.until].map((time) => clamp(x(time), gutter, width));
        const [top, bottom] = [box.ceiling, box.floor].map((level) => clamp(y(level), -2, height + 2));
        return { box, left, right, top, bottom };
      });
    this.points = (this.session.space.value?.points ?? [])
      .filter(([time, level]) => time >= since && time < until && level >= low && level <= high)
      .map(([time, level, frame]) => ({ x: x(time), y: y(level), frame }));
  }

  paint() {
    const { search, chosenBox, space } = this.session;
    const { pen, width, height } = blank(this.area.querySelector("canvas"));
    const names = ["well", "ink", "faint", "bad", "hit", "wash", ...["file", "anonymous", "function"].flatMap((kind) => [kind, `${kind}-edge`])];
    const colours = Object.fromEntries(names.map((name) => [name, cssValue(name)]));
    this.layOut(width, height);
    pen.fillStyle = colours.well;
    pen.fillRect(this.scales.gutter, 0, width, height);
    const shapeOf = ({ left, right, top, bottom }) => [left, top, Math.max(right - left, 1), Math.max(bottom - top, 0.7)];
    for (const drawn of this.drawn) {
      drawn.colour = colours[search.findsMapping(drawn.box) ? "hit" : drawn.box.kind];
      Object.assign(pen, { fillStyle: drawn.colour, strokeStyle: colours[`${drawn.box.kind}-edge`], lineWidth: drawn.bottom - drawn.top > 3 ? 0.7 : 0.25 });
      pen.fillRect(...shapeOf(drawn));
      pen.strokeRect(...shapeOf(drawn));
    }
    const isFound = space.value?.frames.map((frame) => search.finds(nameOf(frame), frame.path, frame.places?.[0].file));
    pen.fillStyle = colours.bad;
    for (const { x, y, frame } of this.points) {
      pen.globalAlpha = !search.isOn ? 0.55 : isFound[frame] ? 1 : 0.08;
      pen.fillRect(x - 1, y - 1, 2, 2);
    }
    pen.globalAlpha = 1;
    this.writeNames(pen, colours);
    this.writeAddresses(pen, colours, height);
    Object.assign(pen, { strokeStyle: colours.ink, lineWidth: 2, fillStyle: colours.wash });
    for (const drawn of this.drawn) if (drawn.box === chosenBox) pen.strokeRect(...shapeOf(drawn));
    const [from, to] = this.drag ?? [];
    if (from && Math.abs(to.x - from.x) >= 12) pen.fillRect(from.x, 0, to.x - from.x, height);
    else if (from) pen.fillRect(0, from.y, width, to.y - from.y);
  }

  writeNames(pen, colours) {
    const written = [];
    for (const { box, colour, left, right, top, bottom } of this.drawn.toReversed()) {
      if (bottom - top < 10 || right - left < 24) continue;
      let text = printable(box.kind === "file" ? lastPart(box.name) : box.name);
      const fitting = Math.floor((text.length * (right - left - 8)) / pen.measureText(text).width);
      if (fitting < text.length) text = `${text.slice(0, Math.max(fitting - 2, 1))}…`;
      const width = pen.measureText(text).width + 6;
      // A function is mostly sampled when it is new, so its name goes at the other end.
      const x = box.kind === "function" ? right - width : left;
      const place = { left: x, right: x + width, y: Math.max(top, 0) + 6.5 };
      if (written.some((other) => Math.abs(other.y - place.y) < 10 && other.left < place.right && place.left < other.right)) continue;
      written.push(place);
      pen.fillStyle = `${colour}dd`;
      pen.fillRect(x + 1, place.y - 5.5, width - 2, Math.min(11, bottom - top - 1.5));
      pen.fillStyle = colours.ink;
      pen.fillText(text, x + 3, place.y);
    }
  }

  writeAddresses(pen, colours, height) {
    const { gutter } = this.scales;
    Object.assign(pen, { font: "10px monospace", textAlign: "right", fillStyle: colours.faint });
    let free = height - 4;
    for (const { box, bottom } of this.drawn.toSorted((one, other) => other.bottom - one.bottom)) {
      if (bottom > free || bottom < 5) continue;
      pen.fillText(box.start, gutter - 7, bottom);
      pen.fillRect(gutter - 4, bottom, 4, 0.7);
      free = bottom - 24;
    }
  }
}
