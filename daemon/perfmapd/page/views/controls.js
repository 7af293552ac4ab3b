// The heading, the filters, the window's times, and the line that says what is being read.

const MAX_OPTIONS = 300;
const LIVE_SPAN = MINUTE;

// `options` are pairs of a value and a title, or of a group's title and its options.
function setOptions(select, options, value) {
  const values = options.flatMap((option) => (Array.isArray(option[1]) ? option[1] : [option])).map(([own]) => own);
  const all = values.includes(value) ? options : [...options, [value, value.replace(/^\w+:/, "")]];
  const make = ([value, title, disabled = false]) =>
    Array.isArray(title) ? element("optgroup", { label: value }, title.map(make)) : element("option", { value, disabled }, title);
  if (hasChanged(select, "options", JSON.stringify(all))) fill(select, all.map(make));
  select.value = value;
}

class Controls {
  constructor(session) {
    const { place } = (this.session = session);
    const onChoice = (id, changesFor) => (byId(id).onchange = ({ target }) => place.set(changesFor(target.value)));
    for (const key of ["event", "unit", "container", "by"]) onChoice(key, (value) => ({ [key]: value }));
    onChoice("thread", (tid) => ({ tid }));
    onChoice("process", (value) => {
      const [, kind, name] = /^(\w+):(.*)$/s.exec(value) ?? [];
      return { program: kind === "program" && name, pid: kind === "pid" && name, tid: "", space: "" };
    });
    for (const id of ["since", "until"]) byId(id).onchange = () => this.takeTime(id);
    byId("zoom-in").onclick = () => session.move(0.5);
    byId("zoom-out").onclick = () => session.move(2);
    byId("all-time").onclick = () => session.choose(null);
    byId("live").onclick = () => this.toggleLive();
    byId("compare").onclick = () => session.compareWith(place.baseline ? null : session.span);
    byId("keys-button").onclick = () => byId("keys").showModal();
  }

  toggleLive() {
    const { session } = this;
    const length = session.place.get("until") ? session.span[1] - session.span[0] : LIVE_SPAN;
    if (session.isLive) session.choose(session.span);
    else session.choose(null, { live: clamp(length, 5 * SECOND, HOUR) });
  }

  // One end that passes the other takes it along, so a single time of day opens that minute.
  takeTime(id) {
    const { session } = this;
    const [input, [since, until]] = [byId(id), session.span];
    const time = readStamp(input.value, session.whole[1] + (id === "until" ? MINUTE : 0));
    input.setCustomValidity(isNaN(time) ? "Give a time such as 03:12, 03:12:05.250 or 2026-03-01 03:12." : "");
    input.ariaInvalid = isNaN(time);
    if (isNaN(time)) return input.reportValidity();
    const isOpenEnded = time >= until || (!session.place.get("until") && until - time > HOUR);
    if (id === "since") session.choose([time, isOpenEnded ? time + MINUTE : until]);
    else session.choose([time > since ? since : time - MINUTE, time]);
  }

  draw() {
    const { session } = this;
    const { about, place, span } = session;
    fill(byId("title"), `${session.event} on ${about.host}`);
    document.title = byId("title").textContent;
    this.drawSummary();
    this.drawFilters();
    this.drawBanner();
    ["since", "until"].forEach((id, end) => {
      const isBeingTyped = session.isLive && document.activeElement === byId(id);
      if (hasChanged(this, id, span[end]) && !isBeingTyped) {
        Object.assign(byId(id), { value: formatStamp(span[end]), ariaInvalid: false }).setCustomValidity("");
      }
    });
    byId("by").value = place.get("by");
    Object.assign(byId("live"), { hidden: !about.recording, ariaPressed: session.isLive });
    byId("compare").ariaPressed = Boolean(place.baseline);
  }

  drawSummary() {
    const { about, tree, measure, stacks } = this.session;
    const causes = Object.entries(about.lost).map(([cause, count]) => `${formatCount(count)} ${cause}`);
    const lost = element("span", { className: causes.length ? "bad" : "" }, `lost in the recording: ${causes.join(", ") || 0}`);
    if (!tree || stacks.isStale) return fill(byId("summary"), stacks.error ? "" : "Reading…; ", lost);
    const whole = tree.total[0];
    const selfOf = (isCounted) => sumOf([...tree.shares.values()].filter((share) => isCounted(share.function)), ({ self }) => self);
    const unsampled = selfOf(({ path }) => path === "[unsampled]");
    const [since, until] = stacks.value.span;
    const rate = whole && !stacks.isBusy && !measure.isLevel ? ` (${measure.rate(this.session.rate(whole))})` : "";
    const parts = [
      `${measure.both(tree.count[0], whole)} in ${formatDuration(until - since)}${rate}`,
      unsampled && `${formatShare(unsampled / whole)} of the time unsampled`,
      `${formatShare(selfOf(({ isNamed }) => !isNamed) / (whole || 1))} with no name`,
    ];
    fill(byId("summary"), `${parts.filter(Boolean).join("; ")}; `, lost);
  }

  drawFilters() {
    const { about, place, overview, load, stacks, processes, event } = this.session;
    const series = [overview, load].flatMap((slot) => slot.value?.series ?? []);
    const namesOf = (key) => [...new Set(series.map((own) => own[key]).filter(Boolean))].sort();
    const menu = (id, all, options, value) => {
      setOptions(byId(id), [["", all], ...options], value);
      byId(id).className = value && "set";
      byId(id).hidden = !options.length && !value;
    };
    setOptions(byId("event"), about.events.map(({ name, title, isAbsent }) => [name, title, isAbsent]), event);
    const programs = namesOf("program").map((name) => [`program:${name}`, name]);
    const pids = processes.slice(0, MAX_OPTIONS).map(({ pid, program, cmdline }) => [`pid:${pid}`, `${pid} ${(cmdline ?? program ?? "").slice(0, 100)}`]);
    const [pid, program] = [place.get("pid"), place.get("program")];
    menu("process", "All processes", [["By name", programs], ["By pid", pids]], pid ? `pid:${pid}` : program && `program:${program}`);
    const threads = (stacks.value?.threads ?? []).filter(({ amount }) => amount).sort((one, other) => other.amount - one.amount);
    const tids = new Map(threads.slice(0, MAX_OPTIONS).reverse().map(({ tid, comm }) => [String(tid), `${tid} ${comm ?? ""}`]));
    // While one is chosen the others are not read, so those that were known stay on offer.
    if (!place.get("tid") || !this.tids) this.tids = [...tids].sort((one, other) => one[0] - other[0]);
    menu("thread", "All threads", this.tids, place.get("tid"));
    menu("unit", "All units", namesOf("unit").map((name) => [name, name]), place.get("unit"));
    const containers = namesOf("container_id").map((id) => [id, id.length === 64 ? id.slice(0, 12) : id]);
    menu("container", "All containers", containers, place.get("container"));
  }

  drawBanner() {
    const { session } = this;
    const { place, load, stacks, baseline, overview, span, readSpan } = session;
    const button = (title, onclick) => element("button", { className: "quiet", onclick }, title);
    const slow = [load, stacks, baseline].find((slot) => slot.isBusy && !slot.isStale && slot.value?.done < 1 && !session.isRefreshing);
    const parts = [];
    const error = session.failure ?? baseline.error ?? (stacks.error ? null : (load.error ?? overview.error));
    if (error) parts.push(element("span", { className: "bad" }, error.replaceAll("\n", " ")), " ");
    if (slow) parts.push(`Reading, oldest first: what is shown is of the first ${Math.floor(100 * slow.value.done)}%. `);
    if (readSpan?.[0] > span[0]) {
      parts.push(`The window has ${counted(load.value.count, "sample")}, so the stacks are of its last ${formatDuration(readSpan[1] - readSpan[0])}. Drag to choose another part.`);
      parts.push(button("Read all of it", () => place.set({ whole: true })));
    }
    if (place.baseline) {
      const isSame = String(place.baseline) === String(span);
      const isEmpty = baseline.value && !baseline.isBusy && !baseline.value.totals.length;
      parts.push(`The baseline is ${formatSpan(place.baseline)}. ${isEmpty ? "It has no samples. " : ""}${isSame ? "Now choose the window to compare with it." : ""}`);
      const base = span.map(Place.stamp).join("..");
      if (!isSame) parts.push(button("Swap", () => session.choose(place.baseline, { base })));
    }
    byId("banner").hidden = !parts.length;
    if (hasChanged(this, "banner", ...parts.map((part) => part.textContent ?? part), ...span)) fill(byId("banner"), parts);
  }
}

// Says why a window has no samples.
function whyEmpty({ span, whole, gaps, place, stacks, event }) {
  if (stacks.error) return [stacks.error];
  const title = `There are no samples of ${event} in ${formatSpan(span)}.`;
  if (span[0] >= whole[1] || span[1] <= whole[0]) return [title, `That is outside the recording, which runs from ${formatSpan(whole)}.`];
  const gap = gaps.find(({ since, until }) => since <= span[0] + 1 && span[1] - 1 <= until);
  if (gap) return [title, `Nothing was recorded from ${formatSpan([gap.since, gap.until].map(Math.floor))}: ${gap.text}.`];
  if (stacks.notes.length) return [title, ...stacks.notes.map((note) => note[0].toUpperCase() + note.slice(1))];
  const filters = FILTERS.filter((key) => place.get(key)).map((key) => `${key} ${place.get(key)}`);
  return [title, filters.length ? `None passes the filters: ${filters.join(", ")}.` : "What was recorded was idle then, or the export's filters left it out."];
}
