// The source of a page that `perfmapctl view` serves. `Embedded` has the same methods.
//
// A query has a `span` of two times, of which the second is excluded and either may be null; an
// `event`; and the filters `program`, `pid`, `tid`, `unit` and `container`. The methods that take one
// hand over their rows as they come, and resolve to the notes that came with them.

function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

// Both kinds of packed record take 24 bytes.
function unpackRecords(base64, unpack) {
  const view = new DataView(bytesOf(base64).buffer);
  const word = (at) => view.getUint32(at, true);
  const long = (at) => word(at) + 2 ** 32 * word(at + 4);
  return Array.from({ length: view.byteLength / 24 }, (_, index) => unpack(24 * index, word, long, view));
}

class Served {
  isExport = false;
  grain = 1;

  async ask(name, parameters, signal, onRow) {
    const token = new URLSearchParams(location.search).get("token");
    const search = new URLSearchParams({ token, q: JSON.stringify(parameters) });
    const response = await fetch(`api/${name}?${search}`, { signal }).catch((error) => {
      throw signal?.aborted ? error : new Error("`perfmapctl view` no longer answers. Start it again, and open its new URL.");
    });
    if (!response.ok) throw new Error(await response.text());
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
      signal?.throwIfAborted();
      const lines = chunk.value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const { row, notes, error } of lines.filter(Boolean).map((line) => JSON.parse(line))) {
        if (error) throw new Error(error);
        if (notes) return notes;
        onRow(row);
      }
    }
    throw new Error("The answer was cut short. The terminal of `perfmapctl view` says why.");
  }

  static parameters({ span: [since, until], event, program, pid, tid, unit, container }) {
    return {
      since: since === null ? null : new Date(since).toISOString(),
      until: until === null ? null : new Date(until - 1).toISOString().replace("Z", "999Z"),
      pids: pid ? [+pid] : null,
      tids: tid ? [+tid] : null,
      ...{ event, program, unit, container },
    };
  }

  async one(name, parameters, signal) {
    let found;
    await this.ask(name, parameters, signal, (row) => (found = row));
    return found;
  }

  about() {
    return this.one("about", {});
  }

  load(query, step, signal, onRow) {
    const unpack = (at, word, long, view) => ({
      time: long(at) * step,
      amount: view.getFloat64(at + 8, true),
      series: word(at + 16),
      count: word(at + 20),
    });
    const parameters = { ...Served.parameters(query), step_ns: step * 1e6 };
    return this.ask("load", parameters, signal, (row) => onRow({ ...row, cells: unpackRecords(row.cells, unpack) }));
  }

  stacks(query, signal, onSlice) {
    return this.ask("stacks", Served.parameters(query), signal, (slice) => {
      const scale = slice.seconds_per_period[query.event] ?? 1;
      const unpack = (at, word, long) => ({
        thread: word(at),
        node: word(at + 4),
        count: long(at + 8),
        amount: long(at + 16) * scale,
      });
      onSlice({ ...slice, nodes: new Uint32Array(bytesOf(slice.nodes).buffer), totals: unpackRecords(slice.totals, unpack) });
    });
  }

  space({ span, event }, pid, hasData, signal) {
    return this.one("space", { ...Served.parameters({ span, event, pid }), has_data: hasData }, signal);
  }

  origin(pid, { start, sinceNs }, signal) {
    return this.one("origin", { pid, address: start, wall_ns: sinceNs }, signal);
  }

  crashes({ span, program, pid, unit, container }, signal) {
    return this.one("crashes", Served.parameters({ span, program, pid, unit, container }), signal);
  }

  sourceText(query, { name, path }, signal) {
    return this.one("source", { ...Served.parameters(query), function: name, path }, signal);
  }
}
