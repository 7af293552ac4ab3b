// The source of an exported page: what export/html.py has packed into it. See `Served`.

class Embedded {
  isExport = true;

  static async unpack(base64) {
    const stream = new Blob([bytesOf(base64)]).stream().pipeThrough(new DecompressionStream("gzip"));
    const buffer = await new Response(stream).arrayBuffer();
    let at = 8 + new DataView(buffer).getUint32(0, true);
    const data = JSON.parse(new TextDecoder().decode(buffer.slice(8, at)));
    for (const [name, kind, length] of data.arrays) {
      data[name] = new (kind === "f" ? Float64Array : Uint32Array)(buffer, at, length);
      at += data[name].byteLength;
    }
    return new Embedded(data);
  }

  constructor(data) {
    this.data = data;
    this.grain = data.grain;
  }

  async about() {
    return this.data.about;
  }

  static takes({ program, pid, tid, unit, container }, thread) {
    const sought = { program, pid, tid, unit, container_id: container };
    return Object.entries(sought).every(([key, value]) => !value || String(thread[key]) === value);
  }

  // Calls back with each selected cell, and the two times between which it lies. Only waits last.
  eachCell(query, callback) {
    const { threads, cellThreads, cellEnds, cellAmounts } = this.data;
    const [since, until] = [query.span[0] ?? -Infinity, query.span[1] ?? Infinity];
    const isTaken = threads.map((thread) => Embedded.takes(query, thread));
    cellThreads.forEach((thread, cell) => {
      const end = cellEnds[cell];
      const start = threads[thread].timed ? end - cellAmounts[cell] * SECOND : end;
      if (isTaken[thread] && start < until && (end > since || start === since))
        callback(cell, Math.max(start, since), Math.min(end, until));
    });
  }

  async load(query, step, signal, onRow) {
    const { threads, cellThreads, cellCounts, cellAmounts, measure, marks } = this.data;
    const sums = new Map();
    const add = (time, series, count, amount) => {
      const number = Math.floor(time / step);
      if (!sums.has(number)) sums.set(number, new Map());
      const cells = sums.get(number);
      if (!cells.has(series)) cells.set(series, { time: number * step, series, count: 0, amount: 0 });
      cells.get(series).count += count;
      cells.get(series).amount += amount;
    };
    this.eachCell(query, (cell, start, end) => {
      if (!threads[cellThreads[cell]].timed) add(end, cellThreads[cell], cellCounts[cell], cellAmounts[cell]);
      for (let next; start < end; start = next) {
        next = Math.min((Math.floor(start / step) + 1) * step, end);
        add(start, cellThreads[cell], +(next === end), (next - start) / SECOND);
      }
    });
    onRow({
      done: 1,
      series: threads.map((thread) => ({ ...thread, measure })),
      cells: [...sums.values()].flatMap((cells) => [...cells.values()]),
      marks: marks.filter((mark) => !mark.pid || this.takesProcess(query, mark.pid)),
    });
    return [];
  }

  takesProcess({ program, pid, unit, container }, itsPid) {
    if (!(program || unit || container)) return !pid || +pid === itsPid;
    return this.data.threads.some((thread) => thread.pid === itsPid && Embedded.takes({ program, pid, unit, container }, thread));
  }

  async stacks(query, signal, onSlice) {
    const { threads, frames, nodes, cellThreads, cellNodes, cellCounts, cellAmounts } = this.data;
    const totals = [];
    this.eachCell(query, (cell, start, end) => {
      const thread = cellThreads[cell];
      const amount = threads[thread].timed ? (end - start) / SECOND : cellAmounts[cell];
      totals.push({ thread, node: cellNodes[cell], count: cellCounts[cell], amount });
    });
    onSlice({ done: 1, threads, frames, nodes, totals });
    return totals.length || !threads.length ? this.data.notes.map((note) => `Of the whole file: ${note}`) : [];
  }

  async space(query, pid) {
    const found = this.data.spaces.find((space) => space.pid === pid);
    if (found) return found;
    throw new Error(`This file has the address spaces of only the busiest processes. Export it again with --pid ${pid}.`);
  }

  async origin() {
    return null;
  }

  async crashes(query) {
    const [since, until] = [query.span[0] ?? -Infinity, query.span[1] ?? Infinity];
    return this.data.crashes.filter(({ time, pid }) => time >= since && time < until && this.takesProcess(query, pid));
  }

  async sourceText() {
    return { texts: {}, notes: ["An exported page holds no source text. `perfmapctl view` shows it."] };
  }
}
