// The call tree of a window, with that of a baseline laid over it.
//
// Node 0 is the root, its children are programs, and each node comes after its parent.

// The stacks of one window, as its source has sent them. Their frames are lines, and not functions.
class Stacks {
  constructor(span) {
    Object.assign(this, { span, threads: [], frames: [], parents: [0], labels: [0], totals: [], done: 0 });
  }

  add({ threads, frames, nodes, totals, done }) {
    for (const thread of threads) this.threads.push({ ...thread, amount: 0 });
    for (const frame of frames) this.frames.push(frame);
    for (let at = 0; at < nodes.length; at += 2) {
      this.parents.push(nodes[at]);
      this.labels.push(nodes[at + 1]);
    }
    for (const total of totals) {
      this.threads[total.thread].amount += total.amount;
      this.totals.push(total);
    }
    this.done = done;
  }
}

const newShare = () => ({ self: 0, total: 0, selfCount: 0, count: 0, baseSelf: 0, baseTotal: 0 });

class CallTree {
  constructor(stacks, baseline, showsInlined) {
    Object.assign(this, { stacks, baseline, showsInlined, functions: [], numbers: new Map(), edges: new Map() });
    Object.assign(this, { parents: [], functionOf: [], isInlined: [], self: [], selfCount: [], baseSelf: [] });
    this.addNode(0, this.numberOf("all", null, "process"), false);
    this.functionOfFrame = this.take(stacks, (node, { count, amount }) => {
      this.self[node] += amount;
      this.selfCount[node] += count;
    });
    if (baseline) this.take(baseline, (node, { amount }) => (this.baseSelf[node] += amount));
    this.sum();
    this.shares = this.sharesBy((node) => this.functionOf[node]);
  }

  static keyOf(name, path, kind) {
    return JSON.stringify([name, path ?? "", kind === "process"]);
  }

  numberOf(name, path, kind, isNamed = true) {
    const key = CallTree.keyOf(name, path, kind);
    if (!this.numbers.has(key)) {
      this.numbers.set(key, this.functions.length);
      this.functions.push({ number: this.functions.length, key, name, path, kind, isNamed, files: new Set() });
    }
    return this.numbers.get(key);
  }

  find(name, path) {
    return this.functions[this.numbers.get(CallTree.keyOf(name, path))];
  }

  addNode(parent, number, isInlined) {
    this.functionOf.push(number);
    this.isInlined.push(isInlined);
    for (const sums of [this.self, this.selfCount, this.baseSelf]) sums.push(0);
    return this.parents.push(parent) - 1;
  }

  child(parent, number, isInlined) {
    const edge = (2 * number + isInlined) * 2 ** 26 + parent;
    let node = this.edges.get(edge);
    if (node === undefined) this.edges.set(edge, (node = this.addNode(parent, number, isInlined)));
    return node;
  }

  // Adds some stacks under their programs. Gives each frame's function, or -1 if it is hidden.
  take({ threads, frames, parents, labels, totals }, add) {
    const functionOf = frames.map((frame) => {
      if (frame.inlined && !this.showsInlined) return -1;
      const kind = frame.path === "[truncated]" || frame.path === "[unsampled]" ? "marker" : frame.kind;
      const number = this.numberOf(nameOf(frame), frame.path, kind, Boolean(frame.symbol));
      if (frame.places?.[0].file) this.functions[number].files.add(frame.places[0].file);
      return number;
    });
    const placed = new Map(); // by program: each of the source's nodes, as one of ours
    const placedOf = threads.map(({ program }) => {
      if (!placed.has(program)) {
        const root = this.child(0, this.numberOf(program ?? "[unknown]", null, "process"), false);
        placed.set(program, new Map([[0, root]]));
      }
      return placed.get(program);
    });
    const path = [];
    for (const total of totals) {
      const known = placedOf[total.thread];
      let node;
      for (let at = total.node; (node = known.get(at)) === undefined; at = parents[at]) path.push(at);
      while (path.length) {
        const label = labels[path.at(-1)];
        if (functionOf[label] >= 0) node = this.child(node, functionOf[label], Boolean(frames[label].inlined));
        known.set(path.pop(), node);
      }
      add(node, total);
    }
    return functionOf;
  }

  sum() {
    const { parents } = this;
    [this.total, this.count, this.baseTotal] = [this.self, this.selfCount, this.baseSelf].map((own) => {
      const sums = Float64Array.from(own);
      for (let node = parents.length - 1; node; node--) sums[parents[node]] += sums[node];
      return sums;
    });
    this.firstChild = new Uint32Array(parents.length);
    this.nextSibling = new Uint32Array(parents.length);
    for (let node = parents.length - 1; node; node--) {
      this.nextSibling[node] = this.firstChild[parents[node]];
      this.firstChild[parents[node]] = node;
    }
  }

  // Adds nodes up by function. `rowOf` gives a node's, or -1. A stack counts once in each total.
  sharesBy(rowOf) {
    const shares = new Map();
    const open = new Uint32Array(this.functions.length);
    const waiting = [0]; // a node, or the complement of a row that is being left
    while (waiting.length) {
      const node = waiting.pop();
      if (node < 0) {
        open[~node]--;
        continue;
      }
      const row = rowOf(node);
      if (row >= 0 && (this.total[node] || this.baseTotal[node])) {
        if (!shares.has(row)) shares.set(row, { function: this.functions[row], ...newShare() });
        const share = shares.get(row);
        share.self += this.self[node];
        share.selfCount += this.selfCount[node];
        share.baseSelf += this.baseSelf[node];
        if (!open[row]++) {
          share.total += this.total[node];
          share.count += this.count[node];
          share.baseTotal += this.baseTotal[node];
        }
        waiting.push(~row);
      }
      for (let child = this.firstChild[node]; child; child = this.nextSibling[child]) waiting.push(child);
    }
    return shares;
  }

  callers({ number }) {
    const { functionOf, parents } = this;
    const isCalled = (node) => functionOf[node] === number && parents[parents[node]];
    return [...this.sharesBy((node) => (isCalled(node) ? functionOf[parents[node]] : -1)).values()];
  }

  callees({ number }) {
    const { functionOf, parents } = this;
    return [...this.sharesBy((node) => (functionOf[parents[node]] === number ? functionOf[node] : -1)).values()];
  }

  // Gives the samples whose stacks have any of these functions.
  under(functions) {
    const numbers = new Set(functions.map(({ number }) => number));
    return this.sharesBy((node) => (numbers.has(this.functionOf[node]) ? 0 : -1)).get(0) ?? newShare();
  }

  heaviestNodeOf({ number }) {
    let best = 0;
    this.functionOf.forEach((own, node) => {
      if (own === number && this.total[node] > (best && this.total[best])) best = node;
    });
    return best;
  }

  // Gives a function's source lines in the window, each with its file and its share.
  lines({ number }) {
    const { frames, parents, labels, totals } = this.stacks;
    const lines = new Map();
    const lineOf = frames.map((frame, label) => {
      if (this.functionOfFrame[label] !== number) return null;
      const { file = null, line = null } = frame.places?.[0] ?? {};
      const key = `${line}:${file}`;
      if (!lines.has(key)) lines.set(key, { file, line, ...newShare(), lastTotal: null });
      return lines.get(key);
    });
    for (const total of totals) {
      let isLeaf = true;
      for (let node = total.node; node; node = parents[node]) {
        const line = lineOf[labels[node]];
        if (line && isLeaf) line.self += total.amount;
        if (line && line.lastTotal !== total) {
          line.total += total.amount;
          line.count += total.count;
          line.lastTotal = total;
        }
        isLeaf &&= this.functionOfFrame[labels[node]] < 0;
      }
    }
    return [...lines.values()].filter((line) => line.total);
  }
}
