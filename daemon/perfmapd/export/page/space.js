// One process's address space: time runs to the right, and addresses upwards.

const AXIS_PIXELS = 112;
const BOX_COLOURS = {
  file: ["#c5dbf6", "#7fa6dc"],
  anonymous: ["#dfe2e7", "#a3abb6"],
  function: ["#a5deb8", "#4ea56c"],
};

class Space {
  constructor(data) {
    Object.assign(this, { data, times: [0, 1], heights: [0, 1], matches: null, band: null });
    const [canvas, chooser] = [byId("space"), byId("process")];
    byId("space-section").hidden = !data.spaces.length;
    for (const space of data.spaces) chooser.add(new Option(`${space.name} (${space.pid})`));
    chooser.addEventListener("change", () => this.zoom([0, 1]));
    byId("all-space").addEventListener("click", () => this.zoom([0, 1]));
    canvas.addEventListener("pointermove", (event) => showTip(event, this.describe(event)));
    canvas.addEventListener("pointerleave", (event) => showTip(event, []));
    onDrag(canvas, "Y", (top, bottom, hasEnded) => {
      const [low, high] = this.heights;
      const chosen = [bottom, top].map((y) => high - y * (high - low));
      this.band = hasEnded ? null : [top, bottom];
      this.zoom(hasEnded && bottom - top > 0.01 ? chosen : this.heights);
    });
  }

  setWindow(window) {
    this.times = window.map((bucket) => bucket / this.data.buckets);
    this.draw();
  }

  search(matches) {
    this.matches = matches;
    this.draw();
  }

  zoom(heights) {
    this.heights = heights;
    this.draw();
  }

  // The boxes and points that are in view, in pixels.
  layOut(space, width, height) {
    const [[since, until], [low, high]] = [this.times, this.heights];
    const x = (time) => AXIS_PIXELS + ((time - since) / (until - since)) * (width - AXIS_PIXELS);
    const y = (level) => ((high - level) / (high - low)) * height;
    const [corners, places, leaves] = ["boxes", "points", "leaves"].map((n) => this.data[n + space.pid]);
    this.boxes = [];
    space.boxes.forEach(([start, end, name, kind, perms, ...makers], index) => {
      const [born, died, floor, ceiling] = corners.subarray(4 * index, 4 * index + 4);
      if (died < since || born > until || ceiling < low || floor > high) return;
      const [left, right] = [born, died].map((time) => clamp(x(time), AXIS_PIXELS, width));
      const [top, bottom] = [ceiling, floor].map((level) => clamp(y(level), -2, height + 2));
      const [begunBy, endedBy] = makers.map((number) => space.stacks[number]);
      this.boxes.push({ start, end, name, kind, perms, begunBy, endedBy, born, died, left, right, top, bottom });
    });
    this.boxes.sort((a, b) => (a.kind === "function") - (b.kind === "function"));
    this.points = [];
    leaves.forEach((frame, index) => {
      const [time, level] = [places[2 * index], places[2 * index + 1]];
      if (time >= since && time <= until && level >= low && level <= high)
        this.points.push({ x: x(time), y: y(level), frame });
    });
  }

  draw() {
    const space = this.data.spaces[byId("process").selectedIndex];
    if (!space) return;
    const { pen, width, height } = blank(byId("space"));
    this.layOut(space, width, height);
    for (const { kind, left, right, top, bottom } of this.boxes) {
      const shape = [left, top, Math.max(right - left, 1), Math.max(bottom - top, 0.7)];
      [pen.fillStyle, pen.strokeStyle] = BOX_COLOURS[kind];
      pen.fillRect(...shape);
      pen.lineWidth = shape[3] > 3 ? 0.7 : 0.25;
      pen.strokeRect(...shape);
    }
    pen.fillStyle = "#c2254d";
    for (const { x, y, frame } of this.points) {
      pen.globalAlpha = !this.matches ? 0.55 : this.matches[frame] ? 1 : 0.06;
      pen.fillRect(x - 1, y - 1, 2, 2);
    }
    pen.globalAlpha = 1;
    this.label(pen, height);
    pen.fillStyle = "#2f6fd033";
    if (this.band) pen.fillRect(0, this.band[0] * height, width, (this.band[1] - this.band[0]) * height);
    const some = (shown, all) => spellCount(shown) + (shown < all ? ` of ${spellCount(all)}` : "");
    const points = some(this.data[`leaves${space.pid}`].length, space.samples);
    byId("drawn").textContent = `${some(space.boxes.length, space.boxCount)} rectangles, ${points} points`;
  }

  label(pen, height) {
    const written = [];
    for (const { name, kind, left, right, top, bottom } of [...this.boxes].reverse()) {
      if (bottom - top < 10 || right - left < 24) continue;
      let text = kind === "file" ? name.slice(name.lastIndexOf("/") + 1) : name;
      const fitting = Math.floor((text.length * (right - left - 8)) / pen.measureText(text).width);
      if (fitting < text.length) text = `${text.slice(0, Math.max(fitting - 2, 1))}…`;
      const width = pen.measureText(text).width + 6;
      // A function is mostly sampled when it is new, so its name goes at the other end.
      const x = kind === "function" ? right - width : left;
      const place = { left: x, right: x + width, y: Math.max(top, 0) + 6.5 };
      if (written.some((w) => Math.abs(w.y - place.y) < 10 && w.left < place.right && place.left < w.right)) continue;
      written.push(place);
      pen.fillStyle = `${BOX_COLOURS[kind][0]}dd`;
      pen.fillRect(x + 1, place.y - 5.5, width - 2, Math.min(11, bottom - top - 1.5));
      pen.fillStyle = "#1c2128";
      pen.fillText(text, x + 3, place.y);
    }
    pen.font = "10px monospace";
    pen.textAlign = "right";
    pen.fillStyle = "#5d6773";
    let free = height - 4;
    for (const { start, bottom } of [...this.boxes].sort((a, b) => b.bottom - a.bottom)) {
      if (bottom > free || bottom < 5) continue;
      pen.fillText(start, AXIS_PIXELS - 7, bottom);
      pen.fillRect(AXIS_PIXELS - 4, bottom, 4, 0.7);
      free = bottom - 24;
    }
  }

  describe({ offsetX, offsetY }) {
    const seconds = (time) => `${+(time * this.data.seconds).toFixed(3)} s`;
    const under = (this.boxes ?? [])
      .filter((b) => b.left <= offsetX && offsetX <= b.right + 1 && b.top <= offsetY && offsetY <= b.bottom + 1)
      .slice(-3);
    const lines = under.map((b) => `${b.name}\n  ${b.start}-${b.end} ${b.perms} from ${seconds(b.born)} to ${seconds(b.died)}`);
    const { begunBy, endedBy } = under.findLast((b) => b.begunBy || b.endedBy) ?? {};
    for (const [title, stack] of [["begun by", begunBy], ["ended by", endedBy]])
      if (stack) lines.push(`${title}\n${stack}`.replaceAll("\n", "\n  "));
    const point = this.points?.find(({ x, y }) => Math.hypot(x - offsetX, y - offsetY) < 3);
    return point ? [...lines, `a sample in ${this.data.frames[point.frame][0]}`] : lines;
  }
}
