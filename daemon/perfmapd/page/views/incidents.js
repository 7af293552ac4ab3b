// The window's crashes, losses and gaps, and the notes that came with its stacks.

const MAX_INCIDENTS = 200;

class Incidents {
  constructor(session) {
    Object.assign(this, { session, area: byId("incidents") });
  }

  drawCount() {
    const count = this.session.incidents.length + this.session.stacks.notes.length;
    fill(byId("incident-count"), count ? ` ${formatCount(count)}` : "");
  }

  draw() {
    const { incidents, crashes, stacks, load, span } = this.session;
    if (!hasChanged(this, "all", load.value, incidents.length, crashes.value, crashes.error, stacks.notes, ...span)) return;
    const notes = [...stacks.notes, crashes.error].filter(Boolean);
    const left = incidents.length - MAX_INCIDENTS;
    fill(
      this.area,
      notes.map((note) => element("article", {}, element("b", {}, "Note"), " ", note)),
      incidents.slice(0, MAX_INCIDENTS).map((incident) => this.article(incident)),
      left > 0 && element("p", { className: "faint" }, `and ${formatCount(left)} more. Choose a shorter window to see them.`),
      !incidents.length && element("p", { className: "faint" }, "This window has no crash, loss or gap."),
    );
  }

  article({ kind, text, pid, since, until }) {
    const { session } = this;
    const crash = session.crashes.value?.find((own) => own.pid === pid && own.time > since - MINUTE && own.time < until + 1);
    const show = element("button", { className: "quiet", onclick: () => showIncident(session, [since, until], "") }, "Show stacks");
    const title = element("b", {}, { gap: "Gap", loss: "Loss", crash: "Crash" }[kind]);
    const when = element("span", { className: "faint" }, formatSpan([since, until].map(Math.floor)));
    const stacks = Object.entries(crash?.stacks ?? {}).map(([name, lines]) => element("div", {}, element("h3", {}, name), codeLines(lines)));
    return element(
      "article",
      { className: kind },
      element("div", { className: "bar" }, title, when, text, kind !== "gap" && show),
      crash && element("p", {}, crash.explanation),
      element("div", { className: "columns" }, stacks),
    );
  }
}
