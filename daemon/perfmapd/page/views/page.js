// Joins the pictures: the tabs, the search, the keys, and following a recorder.

const TABS = { "": "stacks", space: "space", incidents: "incidents" };
const POLL = 2 * SECOND;

class Page {
  constructor(source, about) {
    const session = (this.session = new Session(source, about, () => this.draw()));
    const reveal = (chosen) => this.flames.reveal(chosen);
    this.controls = new Controls(session);
    this.timelines = [new Timeline(session, byId("overview"), true), new Timeline(session, byId("timeline"), false)];
    this.flames = new Flames(session);
    this.functions = new Functions(session, reveal);
    this.detail = new FunctionDetail(session, reveal);
    this.space = new Space(session);
    this.incidents = new Incidents(session);
    this.listen();
    session.changed();
    if (about.recording && !source.isExport) this.follow();
  }

  get tab() {
    return Object.hasOwn(TABS, this.session.place.get("tab")) ? this.session.place.get("tab") : "";
  }

  listen() {
    const { session } = this;
    const { place } = session;
    for (const button of byId("tabs").children) button.onclick = () => place.set({ tab: button.dataset.tab });
    byId("search").oninput = ({ target }) => {
      place.set({ search: target.value }, Boolean(place.get("search") && target.value));
      byId("flames").querySelector(".match")?.scrollIntoView({ block: "nearest" });
    };
    byId("search").onkeydown = ({ key, shiftKey, target }) => {
      if (key === "Enter") this.goToHit(shiftKey ? -1 : 1);
      if (key === "Escape") target.blur();
    };
    byId("next-hit").onclick = () => this.goToHit(1);
    byId("previous-hit").onclick = () => this.goToHit(-1);
    onKeys(document.documentElement, {
      "/": () => byId("search").select(),
      "+": () => session.move(0.5),
      "=": () => session.move(0.5),
      "-": () => session.move(2),
      0: () => session.choose(null),
      "[": () => session.move(1, -0.5),
      "]": () => session.move(1, 0.5),
      ...Object.fromEntries(Object.keys(TABS).map((tab, index) => [index + 1, () => place.set({ tab })])),
      i: () => byId("invert").click(),
      b: () => byId("compare").click(),
      c: () => copy(this.tab ? (session.chosenBox?.start ?? "") : place.get("function")),
      "?": () => byId("keys").showModal(),
      Escape: () => (byId("keys").open ? byId("keys").close() : place.set(this.tab ? { heights: "" } : { focus: "" })),
    });
    addEventListener("resize", () => this.draw());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
    tip.listen();
  }

  goToHit(step) {
    const isOfSpace = this.tab === "space";
    if (this.tab === "incidents") this.session.place.set({ tab: "" });
    const { hits } = isOfSpace ? this.space : this.functions;
    const at = hits.indexOf(isOfSpace ? this.session.chosenBox : (this.session.chosenFunction ?? this.lastHit));
    this.lastHit = hits.at(at < 0 ? Math.min(step, 0) : (at + step) % hits.length);
    if (this.lastHit) (isOfSpace ? this.space : this.flames).reveal(this.lastHit, at >= 0);
  }

  // Asks again only when the last answers have come, and rests for longer if they were slow.
  async follow() {
    const { session } = this;
    while (session.about.recording) {
      const began = performance.now();
      if (!document.hidden && !session.isBusy) {
        await session.catchUp();
        while (session.isBusy) await new Promise((done) => setTimeout(done, 50));
      }
      await new Promise((done) => setTimeout(done, Math.max(POLL, 4 * (performance.now() - began))));
    }
  }

  draw() {
    const { session, tab } = this;
    for (const [name, id] of Object.entries(TABS)) byId(id).hidden = name !== tab;
    for (const button of byId("tabs").children) button.ariaSelected = button.dataset.tab === tab;
    this.controls.draw();
    for (const timeline of this.timelines) timeline.draw();
    const views = { "": [this.flames, this.functions, this.detail], space: [this.space], incidents: [this.incidents] };
    for (const view of views[tab]) view.draw();
    this.incidents.drawCount();
    this.drawSearch();
    const { classList } = document.body;
    classList.toggle("stale", Boolean(session.stacks.isStale || (tab === "space" && session.space.isStale)));
    classList.toggle("ready", !session.isBusy);
    tip.update();
  }

  drawSearch() {
    const { search, place, tree, measure } = this.session;
    const [input, matched] = [byId("search"), byId("matched")];
    if (input.value !== place.get("search")) input.value = place.get("search");
    input.ariaInvalid = Boolean(search.problem);
    matched.className = search.problem ? "bad" : "faint";
    const { hits } = this.functions;
    const mappings = this.tab === "space" ? this.space.hits : null;
    if (hasChanged(this, "found", hits)) this.found = hits.length ? tree.under(hits) : null;
    const share = this.found && `: ${measure.both(this.found.count, this.found.total)}, ${formatShare(this.found.total / tree.total[0])}`;
    const words = `${mappings ? `${counted(mappings.length, "rectangle")}; ` : ""}${counted(hits.length, "name")}${share ?? ""}`;
    fill(matched, search.problem ?? (search.isOn && tree && words));
    for (const id of ["next-hit", "previous-hit"]) byId(id).disabled = !(mappings ?? hits).length;
  }
}

async function main() {
  const packed = byId("data").textContent;
  const source = packed ? await Embedded.unpack(packed) : new Served();
  new Page(source, await source.about());
}

main().catch((error) => {
  const cause = byId("data").textContent ? `This page is damaged, or the browser is too old for it: ${error}` : error.message;
  fill(byId("summary"), element("span", { className: "bad" }, cause.replaceAll("\n", " ")));
});
