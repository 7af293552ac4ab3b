// What the pictures share. A name only ever reaches the page as text, through `element`.

const byId = (id) => document.getElementById(id);
const cssValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  fill(made, ...children);
  return made;
}

function fill(parent, ...children) {
  const shown = children.flat().filter((child) => child || child === 0);
  parent.replaceChildren(...shown.map((child) => (child instanceof Node ? child : printable(child))));
}

const paragraphs = (texts) => texts.flatMap((text) => text.split("\n")).map((text) => element("p", {}, text));
const codeLines = (lines) => lines.map((line) => element("pre", {}, line));

// Redraws only when something that the drawing depends on is another, so focus and scrolling last.
function hasChanged(owner, name, ...parts) {
  const known = ((owner.drawnFrom ??= {})[name] ?? []);
  owner.drawnFrom[name] = parts;
  return parts.length !== known.length || parts.some((part, index) => part !== known[index]);
}

async function copy(text) {
  await navigator.clipboard.writeText(text);
}

function copyButton(title, text) {
  const button = element("button", { className: "quiet" }, title);
  button.onclick = async () => {
    fill(button, await copy(text).then(() => "Copied", () => "The browser refuses"));
    setTimeout(() => fill(button, title), 1500);
  };
  return button;
}

// The tooltip asks again whenever the pointer or a picture has changed, so it cannot go stale.
// An element with a `describe` method gives the lines for itself and for all that is in it.
const tip = {
  pointer: null,

  update() {
    const target = this.pointer && document.elementFromPoint(...this.pointer);
    let describer = target;
    while (describer && !describer.describe) describer = describer.parentElement;
    const lines = describer?.describe(target, ...this.pointer)?.filter(Boolean) ?? [];
    const box = byId("tip");
    box.hidden = !lines.length;
    fill(box, lines.map((line) => element("div", {}, line)));
    if (box.hidden) return;
    const [x, y] = this.pointer;
    box.style.left = "0";
    box.style.left = `${clamp(x + 12, 0, innerWidth - box.offsetWidth - 8)}px`;
    box.style.top = `${Math.max(y + box.offsetHeight + 24 > innerHeight ? y - box.offsetHeight - 10 : y + 18, 0)}px`;
  },

  moveTo(pointer) {
    this.pointer = pointer;
    this.update();
  },

  listen() {
    addEventListener("pointermove", (event) => this.moveTo([event.clientX, event.clientY]));
    document.documentElement.addEventListener("pointerleave", () => this.moveTo(null));
    addEventListener("scroll", () => this.update(), true);
  },
};

// A cleared canvas, to be drawn on in CSS pixels.
function blank(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return { pen, width, height };
}

// Calls `onMove` with the two corners of a drag, in pixels, and then with null before `onEnd`.
function onDrag(area, onMove, onEnd) {
  let from = null;
  const placeOf = (event) => {
    const { left, top, width, height } = area.getBoundingClientRect();
    return { x: clamp(event.clientX - left, 0, width), y: clamp(event.clientY - top, 0, height) };
  };
  const stop = () => onMove((from = null));
  area.addEventListener("pointerdown", (event) => {
    if (event.button || event.target.onclick) return;
    from = placeOf(event);
    area.setPointerCapture(event.pointerId);
  });
  area.addEventListener("pointermove", (event) => from && onMove([from, placeOf(event)]));
  area.addEventListener("pointercancel", stop);
  area.addEventListener("pointerup", (event) => {
    const start = from;
    stop();
    if (start) onEnd([start, placeOf(event)], event);
  });
}

// Calls the action of each key that is pressed within an element, other than in a field.
function onKeys(area, actions) {
  area.addEventListener("keydown", (event) => {
    const isTaken = event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select, input:not([type=checkbox])");
    if (isTaken || event.defaultPrevented || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

// Makes a table. A column has a `title`, a `cell`, and perhaps a `share` from 0 to 1, drawn as a bar.
function tableOf(columns, rows, onChoice = null) {
  const classOf = (column) => ({ className: column.isText ? "" : "number" });
  const head = element("tr", {}, columns.map((column) => element("th", { ...classOf(column), ...column.header }, column.title)));
  const lines = rows.map((row, index) => {
    const cells = columns.map((column) => {
      const cell = element("td", classOf(column), column.cell(row));
      if (column.share) cell.style.setProperty("--fill", formatShare(column.share(row)));
      return cell;
    });
    return element("tr", { row, ...(onChoice && { tabIndex: index ? -1 : 0, onclick: () => onChoice(row) }) }, cells);
  });
  const body = element("tbody", {}, lines);
  onKeys(body, {
    ArrowDown: ({ target }) => target.nextSibling?.focus(),
    ArrowUp: ({ target }) => target.previousSibling?.focus(),
    Enter: ({ target }) => target.click(),
  });
  return element("table", {}, element("thead", {}, head), body);
}
