// The flame graph, with its root on top. Widths go by amount, as shares do in `report`.

const ROW_PIXELS = 18;
const NARROWEST_PIXELS = 2.5;
const LEGIBLE_PIXELS = 40;

class Flames {
  constructor(session) {
    const { place } = (this.session = session);
    Object.assign(this, { area: byId("flames"), window: byId("flames-window"), boxes: new Map(), cursor: null });
    this.area.onclick = ({ target }) => target.branch && this.zoom(target.branch);
    this.area.describe = ({ branch }) => branch && this.describe(branch);
    byId("invert").onchange = ({ target }) => place.set({ invert: target.checked, focus: "" });
    byId("inlined").onchange = ({ target }) => place.set({ flat: !target.checked, focus: "" });
    byId("unzoom").onclick = () => place.set({ focus: "" });
    const sibling = (step) => {
      const siblings = this.cursor?.parent?.children ?? [];
      return siblings[siblings.indexOf(this.cursor) + step];
    };
    onKeys(this.window, {
      ArrowDown: () => this.moveCursor(this.cursor?.children.find((child) => this.boxes.has(child))),
      ArrowUp: () => this.moveCursor(this.cursor?.parent),
      ArrowLeft: () => this.moveCursor(sibling(-1)),
      ArrowRight: () => this.moveCursor(sibling(1)),
      Enter: () => this.cursor && this.zoom(this.cursor),
    });
  }

  zoom(branch) {
    this.cursorPath = branch.path;
    this.session.chooseFunction(branch.function, { focus: branch.path });
  }

  moveCursor(branch) {
    if (!this.boxes.has(branch)) return;
    this.setCursor(branch);
    const box = this.boxes.get(branch);
    box.scrollIntoView({ block: "nearest" });
    const { left, top, width } = box.getBoundingClientRect();
    tip.moveTo([left + Math.min(width / 2, 30), top + ROW_PIXELS / 2]);
  }

  setCursor(branch) {
    this.boxes.get(this.cursor)?.classList.remove("cursor");
    this.boxes.get((this.cursor = branch))?.classList.add("cursor");
    this.cursorPath = branch.path;
  }

  // Chooses a function, and brings its widest frame into view, zooming if that is too narrow to read.
  reveal(chosen, replaces = false) {
    const branch = this.root.reach(this.session.tree.heaviestNodeOf(chosen));
    const isLegibleIn = (focus) => (branch.total / focus.total) * this.area.clientWidth >= LEGIBLE_PIXELS;
    const line = branch.lineage;
    const focus = line.includes(this.focus) && isLegibleIn(this.focus) ? this.focus : line.find(isLegibleIn);
    this.session.chooseFunction(chosen, { focus: focus?.path }, replaces);
    this.setCursor(branch);
    this.boxes.get(branch)?.scrollIntoView({ block: "nearest" });
  }

  describe(branch) {
    const { session } = this;
    const { measure, tree } = session;
    const { name, path, kind } = branch.function;
    const lines = [name + (branch.isInlined ? " (inlined)" : ""), path];
    lines.push(`${measure.both(branch.count, branch.total)}, ${formatShare(branch.total / tree.total[0])}`);
    if (branch.self) lines.push(`in itself: ${measure.both(branch.selfCount, branch.self)}`);
    if (tree.baseline) lines.push(`${measure.rate(session.rate(branch.total))}, against ${measure.rate(session.rate(branch.baseTotal, true))}`);
    if (kind === "process" && branch.parent) {
      const own = session.processes.filter(({ program }) => program === name);
      lines.push(...own.slice(0, 4).map(({ pid, cmdline }) => `${pid} ${cmdline?.slice(0, 200) ?? ""}`), own.length > 4 && `and ${own.length - 4} more`);
    }
    return lines;
  }

  draw() {
    const { session } = this;
    const { tree, place, search, chosenFunction } = session;
    const isInverted = (byId("invert").checked = Boolean(place.get("invert")));
    byId("inlined").checked = !place.get("flat");
    byId("changes").hidden = !(byId("kinds").hidden = Boolean(place.baseline));
    const isEmpty = session.stacks.error || (tree && !tree.total[0] && !session.stacks.isBusy);
    byId("empty").hidden = !isEmpty;
    fill(byId("empty"), isEmpty ? paragraphs(whyEmpty(session)) : []);
    if (hasChanged(this, "root", tree, isInverted)) this.root = tree && (isInverted ? CallerBranch.root(tree) : new CalleeBranch(tree));
    this.focus = this.root?.follow(place.get("focus"));
    byId("unzoom").disabled = !this.focus?.parent;
    if (!hasChanged(this, "boxes", this.focus, search, chosenFunction, this.area.clientWidth, session.measure.kind)) return;
    this.layOut(search, chosenFunction);
    if (!this.boxes.size) return;
    const cursor = this.root.follow(this.cursorPath ?? "");
    const question = session.isLive ? place.get("live") : session.stacks.key;
    const isNew = hasChanged(this, "scroll", question, place.get("focus"), isInverted, session.stacks.isBusy && !session.isLive);
    this.setCursor(this.boxes.has(cursor) && cursor.parent ? cursor : this.focus);
    if (isNew) this.scrollToHotCode(isInverted);
  }

  // A long trunk would fill the window, and hide where the time goes.
  scrollToHotCode(isInverted) {
    let hottest = this.focus;
    if (!isInverted) for (const branch of this.boxes.keys()) if (branch.self > hottest.self && branch.depth > this.focus.depth) hottest = branch;
    const rows = Math.floor(this.window.clientHeight / ROW_PIXELS);
    this.window.scrollTop = Math.max(hottest.depth + (isInverted ? rows - 2 : 3) - rows, 0) * ROW_PIXELS;
  }

  layOut(search, chosen) {
    const { focus, area } = this;
    const [pixels, fragment] = [area.clientWidth, document.createDocumentFragment()];
    const isFound = new Map();
    this.boxes.clear();
    let deepest = -1;
    const add = (branch, left, width) => {
      const own = branch.function;
      if (!isFound.has(own)) isFound.set(own, own.number > 0 && search.findsFunction(own));
      const box = this.boxOf(branch, left, width, pixels);
      for (const [name, holds] of [["match", isFound.get(own)], ["chosen", own === chosen], ["above", branch.depth < focus.depth]])
        if (holds) box.classList.add(name);
      this.boxes.set(branch, fragment.appendChild(box));
      deepest = Math.max(deepest, branch.depth);
    };
    const waiting = focus?.total ? [[focus, 0]] : [];
    if (waiting.length) for (const above of focus.lineage.slice(0, -1)) add(above, 0, 1);
    while (waiting.length) {
      let [branch, left] = waiting.pop();
      add(branch, left, branch.total / focus.total);
      for (const child of branch.children) {
        if ((child.total / focus.total) * pixels < NARROWEST_PIXELS) break;
        waiting.push([child, left]);
        left += child.total / focus.total;
      }
    }
    area.replaceChildren(fragment);
    area.style.height = `${(deepest + 1) * ROW_PIXELS}px`;
  }

  boxOf(branch, left, width, pixels) {
    const { name, kind } = branch.function;
    const box = element("div", { branch, className: kind }, width * pixels > 20 && name);
    if (branch.tree.baseline) {
      const [now, then] = [this.session.rate(branch.total), this.session.rate(branch.baseTotal, true)];
      box.className = now >= then ? "more" : "less";
      box.style.setProperty("--strength", `${Math.round((65 * Math.abs(now - then)) / Math.max(now, then))}%`);
    }
    if (branch.isInlined) box.classList.add("inlined");
    box.style.setProperty("--shade", `${((name.length * 5 + name.charCodeAt(name.length >> 1)) % 9) - 4}%`);
    box.style.left = `${100 * left}%`;
    box.style.width = `${100 * width}%`;
    box.style.top = `${branch.depth * ROW_PIXELS}px`;
    return box;
  }
}
