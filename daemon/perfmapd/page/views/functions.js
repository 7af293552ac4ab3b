// The table of functions. A search narrows it to its hits.

const MAX_ROWS = 300;

// The columns for shares of functions. Each has a `rank`, by which the highest comes first.
function shareColumns(session, hasSelf = true) {
  const { tree, measure } = session;
  const percent = (key, title) => {
    const share = (row) => row[key] / (tree.total[0] || 1);
    return { key, title, share, rank: share, cell: (row) => formatShare(share(row)) };
  };
  const figure = (key, title, valueOf) => ({ key, title, rank: valueOf, cell: (row) => measure.bareRate(valueOf(row)) });
  const change = (key, title, now, then) => {
    const valueOf = (row) => session.rate(row[now]) - session.rate(row[then], true);
    const cell = (row) => (valueOf(row) < 0 ? "−" : "+") + measure.bareRate(Math.abs(valueOf(row)));
    return { key, title, cell, rank: (row) => Math.abs(valueOf(row)) };
  };
  const name = {
    key: "name",
    title: tree.baseline && measure.kind === "seconds" ? `Function (in ${measure.rateUnit})` : "Function",
    isText: true,
    cell: ({ function: { name, path } }) => [name, element("small", {}, lastPart(path ?? ""))],
  };
  if (!tree.baseline) return [hasSelf && percent("self", "Self"), percent("total", "Total"), name].filter(Boolean);
  const [now, then] = hasSelf ? ["self", "baseSelf"] : ["total", "baseTotal"];
  return [
    change("change", "Change", now, then),
    figure("before", "Before", (row) => session.rate(row[then], true)),
    figure("after", "After", (row) => session.rate(row[now])),
    hasSelf && change("total", "In total", "total", "baseTotal"),
    name,
  ].filter(Boolean);
}

function describeShare({ measure }, share) {
  return [
    share.function.name,
    share.function.path,
    `in total: ${measure.both(share.count, share.total)}`,
    `in itself: ${measure.both(share.selfCount, share.self)}`,
  ];
}

// Makes a table of the first rows, which says how many more there are.
function shareTable(session, columns, rows, onChoice) {
  const table = tableOf(columns, rows.slice(0, MAX_ROWS), (row) => onChoice(row.function));
  table.describe = (target) => target.closest("tr")?.row && describeShare(session, target.closest("tr").row);
  const more = rows.length > MAX_ROWS && element("p", { className: "faint" }, `and ${formatCount(rows.length - MAX_ROWS)} more. Search to find one.`);
  return [table, more];
}

class Functions {
  constructor(session, onChoice) {
    Object.assign(this, { session, onChoice, area: byId("functions") });
  }

  // The functions and programs that the search finds in the window, the heaviest first.
  get hits() {
    const { tree, search } = this.session;
    if (hasChanged(this, "hits", tree, search)) {
      const shares = tree && search.isOn ? [...tree.shares.values()] : [];
      const found = shares.filter((share) => share.total && share.function.number && search.findsFunction(share.function));
      this.found = found.sort((one, other) => other.total - one.total).map((share) => share.function);
    }
    return this.found;
  }

  draw() {
    const { tree, search, place, chosenFunction, measure } = this.session;
    if (hasChanged(this, "table", tree, search, place.get("sort"), measure.kind)) {
      const hadFocus = this.area.querySelector("th button:focus");
      fill(this.area, tree?.shares.size ? this.table() : []);
      if (hadFocus) this.area.querySelector("th[aria-sort] button")?.focus();
    }
    for (const line of this.area.querySelectorAll("tbody tr")) line.ariaSelected = line.row.function === chosenFunction;
  }

  table() {
    const { session } = this;
    const { tree, search, place, measure } = session;
    const columns = shareColumns(session);
    const [key, isReversed] = place.get("sort").split("-");
    // A thread waits, and maps memory, deep in a library, so no function's own share says anything.
    const usual = measure.isOfWaits || measure.kind === "bytes" ? columns.find((own) => own.key === "total") : columns[0];
    const sorted = columns.find((column) => column.key === key) ?? usual;
    for (const column of columns) {
      const isDescending = Boolean(column.rank) !== Boolean(isReversed);
      const onclick = () => place.set({ sort: column === sorted && !isReversed ? `${column.key}-reversed` : column.key });
      column.header = { ariaSort: column === sorted ? (isDescending ? "descending" : "ascending") : null };
      column.title = element("button", { onclick }, column.title);
    }
    const rows = [...tree.shares.values()].filter((row) => row.function.kind !== "process" && (!search.isOn || search.findsFunction(row.function)));
    if (sorted.rank) for (const row of rows) row.rank = sorted.rank(row);
    const byName = (one, other) => one.function.name.localeCompare(other.function.name);
    rows.sort(sorted.rank ? (one, other) => other.rank - one.rank || other.total - one.total || other.self - one.self : byName);
    return shareTable(session, columns, isReversed ? rows.reverse() : rows, this.onChoice);
  }
}
