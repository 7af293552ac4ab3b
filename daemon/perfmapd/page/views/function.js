// The chosen function: its callers and callees over all paths, and its source lines.

const DETAILS = { "": "Callers", callees: "Callees", source: "Source" };
const LINES_AROUND = 3;

class FunctionDetail {
  constructor(session, onChoice) {
    Object.assign(this, { session, onChoice, area: byId("function") });
  }

  draw() {
    const { session, area } = this;
    const { tree, place, text, chosenFunction: chosen } = session;
    const share = chosen && tree.shares.get(chosen.number);
    area.hidden = !place.get("function") || !tree;
    if (area.hidden || !hasChanged(this, "all", tree, chosen, place.get("function"), place.get("detail"), text.value, text.error, text.isStale)) return;
    const hadFocus = area.contains(document.activeElement);
    const close = element("button", { className: "quiet", ariaLabel: "Close", onclick: () => session.chooseFunction(null) }, "×");
    const name = place.get("function");
    const title = element("div", { className: "bar" }, element("h2", {}, name), element("span", { className: "group last" }, copyButton("Copy", name), close));
    if (!share) return fill(area, title, element("p", { className: "faint" }, "It has no samples in this window."));
    const tabs = Object.entries(DETAILS).map(([detail, label]) =>
      element("button", { className: "quiet", ariaPressed: detail === place.get("detail"), onclick: () => place.set({ detail }) }, label),
    );
    const figures = element("span", { className: "faint key" }, `${session.measure.both(share.count, share.total)} in total`);
    const body = element("div", { className: "scrolls" }, place.get("detail") === "source" ? this.source(chosen, share) : this.calls(chosen));
    fill(area, title, element("div", { className: "bar" }, tabs, figures), body);
    const hottest = body.querySelector(".hottest");
    if (hottest) body.scrollTop = hottest.getBoundingClientRect().top - body.getBoundingClientRect().top - body.clientHeight / 2;
    if (hadFocus) area.querySelector("[aria-pressed=true]")?.focus();
  }

  calls(chosen) {
    const { session } = this;
    const isOfCallees = session.place.get("detail") === "callees";
    const rows = isOfCallees ? session.tree.callees(chosen) : session.tree.callers(chosen);
    const columns = shareColumns(session, false);
    if (rows.length) return shareTable(session, columns, rows.sort((one, other) => columns[0].rank(other) - columns[0].rank(one)), this.onChoice);
    return element("p", { className: "faint" }, isOfCallees ? "It calls nothing in these stacks." : "It is the outermost frame of its stacks.");
  }

  source(chosen, share) {
    const { tree, text } = this.session;
    const lines = tree.lines(chosen);
    const note = (words) => element("p", { className: "faint" }, words);
    if (!lines.some(({ file }) => file)) return note("It has no source lines. Native code needs its debug information for those.");
    const known = text.isStale ? null : text.value;
    const percent = (key, title) => ({
      title,
      share: (row) => (row[key] ?? 0) / share.total,
      cell: (row) => row[key] > 0 && formatShare(row[key] / tree.total[0]),
    });
    const hottest = lines.reduce((one, other) => (other.total > one.total ? other : one));
    const tables = [...Map.groupBy(lines, ({ file }) => file)].map(([file, own]) => {
      const texts = (known && Object.hasOwn(known.texts, file) && known.texts[file]) || {};
      const rows = new Map(own.map((row) => [row.line, row]));
      for (const { line } of own)
        for (let near = line - LINES_AROUND; line && near <= line + LINES_AROUND; near++)
          if (near in texts && !rows.has(near)) rows.set(near, { line: near });
      const columns = [
        percent("self", "Self"),
        percent("total", "Total"),
        { title: "Line", cell: ({ line }) => line ?? "?" },
        { title: file === null ? "no file" : lastPart(file), isText: true, cell: ({ line }) => element("code", {}, texts[line]) },
      ];
      const table = tableOf(columns, [...rows.values()].sort((one, other) => one.line - other.line));
      for (const line of table.querySelectorAll("tbody tr")) line.classList.toggle("hottest", line.row === hottest);
      table.describe = (target) => {
        const row = target.closest("tr")?.row;
        return [`${file ?? "no file"}${row?.line ? `:${row.line}` : ""}`, texts[row?.line]?.trim(), row?.total && this.session.measure.both(row.count, row.total)];
      };
      return table;
    });
    return [...tables, ...[text.error, ...(known?.notes ?? [])].filter(Boolean).map(note)];
  }
}
