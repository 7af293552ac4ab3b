// Joins the pictures. A name only ever reaches the page as text.

function summarize(data) {
  document.title = byId("title").textContent = `${data.event} on ${data.host}`;
  const causes = Object.entries(data.lost).map(([cause, count]) => `${spellCount(count)} ${cause}`);
  const when = data.startMs === null ? "" : ` in ${+data.seconds.toPrecision(3)} s from ${new Date(data.startMs).toLocaleString()}`;
  const unsampled = data.unsampledShare ? `; ${spellShare(data.unsampledShare)} of the time unsampled` : "";
  byId("summary").textContent =
    `${spellCount(data.samples)} samples${when}${unsampled}; ${spellShare(data.unnamedShare)} with no name; ` +
    `lost: ${causes.join(", ") || 0}`;
}

// Names are full of brackets and stars, so only what is between slashes is a pattern.
function matcher(text) {
  try {
    if (/^\/.+\/$/.test(text)) return RegExp.prototype.test.bind(new RegExp(text.slice(1, -1)));
  } catch {} // it is still being typed
  return (name) => name.toLowerCase().includes(text.toLowerCase());
}

async function main() {
  const data = await unpack();
  summarize(data);
  const [flames, space] = [new Flames(data), new Space(data)];
  const strip = new Strip(data, (window) => [flames, space].forEach((view) => view.setWindow(window)));
  strip.choose(0, 1);
  flames.zoom(0);
  byId("search").addEventListener("input", ({ target: { value } }) => {
    const isSought = matcher(value);
    const matches = value ? Uint8Array.from(data.frames, ([name]) => isSought(name)) : null;
    [flames, space].forEach((view) => view.search(matches));
  });
  addEventListener("keydown", (event) => event.key === "Escape" && flames.zoom(0));
  addEventListener("resize", () => [strip, flames, space].forEach((view) => view.draw()));
  document.body.classList.add("ready");
}

main().catch((error) => {
  byId("summary").textContent = `This page is damaged, or the browser is too old for it: ${error}`;
});
