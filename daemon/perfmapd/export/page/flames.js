// The flame graph, callers on top. Widths go by period, as shares do in `report`.

const ROW_PIXELS = 18;
const TRUNK_ROWS = 8;
const NARROWEST_PIXELS = 1.5;

class Flames {
  constructor(data) {
    Object.assign(this, { data, focus: 0, matches: null });
    this.link();
    const nodeOf = (event) => event.target.node;
    const area = byId("flames");
    area.addEventListener("click", (event) => this.zoom(nodeOf(event) ?? this.focus));
    area.addEventListener("pointermove", (event) => showTip(event, this.describe(nodeOf(event))));
    area.addEventListener("pointerleave", (event) => showTip(event, []));
    byId("unzoom").addEventListener("click", () => this.zoom(0));
  }

  // Each node's children, in the order of their names, which is that of their labels.
  link() {
    const { parents, labels, frames } = this.data;
    const firstWith = new Uint32Array(frames.length);
    const nextWith = new Uint32Array(parents.length);
    for (let node = 1; node < parents.length; node++) {
      nextWith[node] = firstWith[labels[node]];
      firstWith[labels[node]] = node;
    }
    this.firstChild = new Uint32Array(parents.length);
    this.nextSibling = new Uint32Array(parents.length);
    for (let label = frames.length - 1; label >= 0; label--) {
      for (let node = firstWith[label]; node; node = nextWith[node]) {
        this.nextSibling[node] = this.firstChild[parents[node]];
        this.firstChild[parents[node]] = node;
      }
    }
  }

  setWindow([first, end]) {
    const { parents, bucketStarts, cellNodes, cellCounts, cellPeriods } = this.data;
    const counts = (this.counts = new Float64Array(parents.length));
    const periods = (this.periods = new Float64Array(parents.length));
    for (let cell = bucketStarts[first]; cell < bucketStarts[end]; cell++) {
      counts[cellNodes[cell]] += cellCounts[cell];
      periods[cellNodes[cell]] += cellPeriods[cell] || cellCounts[cell];
    }
    this.ownCounts = counts.slice();
    this.ownPeriods = periods.slice();
    for (let node = parents.length - 1; node; node--) {
      counts[parents[node]] += counts[node];
      periods[parents[node]] += periods[node];
    }
    while (this.focus && !periods[this.focus]) this.focus = parents[this.focus];
    this.search(this.matches);
  }

  // `matches` says of each frame whether it is sought. A stack counts once.
  search(matches) {
    const { parents, labels } = this.data;
    const isUnder = new Uint8Array(parents.length);
    let count = 0;
    let period = 0;
    for (let node = 1; matches && node < parents.length; node++) {
      isUnder[node] = isUnder[parents[node]] | matches[labels[node]];
      if (isUnder[node] && !isUnder[parents[node]]) {
        count += this.counts[node];
        period += this.periods[node];
      }
    }
    const share = spellShare(period / (this.periods[0] || 1));
    byId("matched").textContent = matches ? `matches ${spellAmount(this.data, count, period)}, ${share}` : "";
    this.matches = matches;
    this.draw();
  }

  zoom(node) {
    this.focus = node;
    this.draw();
    // A long trunk would fill the window, and hide where it branches.
    byId("flames-window").scrollTop = Math.max(this.trunkDepth - TRUNK_ROWS, 0) * ROW_PIXELS;
  }

  frame(node) {
    return node ? this.data.frames[this.data.labels[node]] : ["all", null, "process"];
  }

  describe(node) {
    if (node === undefined) return [];
    const [name, path] = this.frame(node);
    const share = spellShare(this.periods[node] / (this.periods[0] || 1));
    const total = spellAmount(this.data, this.counts[node], this.periods[node]);
    const own = this.data.isOfWaits ? spellSeconds(this.ownPeriods[node]) : spellCount(this.ownCounts[node]);
    return [name, this.data.paths[path], `${total}, ${share}; ${own} in itself`].filter(Boolean);
  }

  box(node, depth, left, width, pixels) {
    const box = document.createElement("div");
    const [name, , kind] = this.frame(node);
    box.node = node;
    box.className = node && this.matches?.[this.data.labels[node]] ? `${kind} match` : kind;
    if (width * pixels > 20) box.textContent = name;
    box.style.setProperty("--shade", `${73 + ((this.data.labels[node] * 7) % 13)}%`);
    box.style.left = `${100 * left}%`;
    box.style.width = `${100 * width}%`;
    box.style.top = `${depth * ROW_PIXELS}px`;
    return box;
  }

  draw() {
    const area = byId("flames");
    const pixels = area.clientWidth;
    const boxes = document.createDocumentFragment();
    const above = [];
    for (let node = this.focus; node; ) above.unshift((node = this.data.parents[node]));
    above.forEach((node, depth) => boxes.appendChild(this.box(node, depth, 0, 1, pixels)).classList.add("above"));
    const whole = this.periods[this.focus];
    const waiting = whole ? [[this.focus, above.length, 0]] : [];
    let deepest = (this.trunkDepth = 0);
    while (waiting.length) {
      let [node, depth, left] = waiting.pop();
      boxes.appendChild(this.box(node, depth, left, this.periods[node] / whole, pixels));
      deepest = Math.max(deepest, depth);
      if (this.periods[node] > 0.8 * whole) this.trunkDepth = depth;
      for (let child = this.firstChild[node]; child; child = this.nextSibling[child]) {
        const width = this.periods[child] / whole;
        if (width * pixels >= NARROWEST_PIXELS) waiting.push([child, depth + 1, left]);
        left += width;
      }
    }
    area.replaceChildren(boxes);
    area.style.height = `${(deepest + 1) * ROW_PIXELS}px`;
  }
}
