// Unpacks what html.py has packed, and holds what the three pictures share.

const byId = (id) => document.getElementById(id);
const spellCount = (count) => count.toLocaleString("en");
const spellShare = (share) => `${(100 * share).toFixed(1)}%`;
const spellSeconds = (ns) => `${+(ns / 1e9).toPrecision(4)} s`;
// Waits differ in length, so a count of them says nothing.
const spellAmount = (data, count, period) => (data.isOfWaits ? spellSeconds(period) : `${spellCount(count)} samples`);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

async function unpack() {
  const text = atob(byId("data").textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const buffer = await new Response(stream).arrayBuffer();
  let at = 4 + new DataView(buffer).getUint32(0, true);
  const data = JSON.parse(new TextDecoder().decode(buffer.slice(4, at)));
  for (const [name, kind, length] of data.arrays) {
    data[name] = new (kind === "f" ? Float32Array : Uint32Array)(buffer, at, length);
    at += 4 * length;
  }
  data.buckets = data.bucketStarts.length - 1;
  return data;
}

function showTip(event, lines) {
  const tip = byId("tip");
  tip.hidden = !lines.length;
  tip.textContent = lines.join("\n");
  const isLow = event.clientY + tip.offsetHeight + 24 > innerHeight;
  tip.style.left = `${clamp(event.clientX + 12, 0, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${event.clientY + (isLow ? -tip.offsetHeight - 8 : 18)}px`;
}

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

// Calls back with both ends of a drag along "X" or "Y", from 0 to 1, and whether it has ended.
function onDrag(canvas, axis, callback) {
  let from = null;
  const size = () => (axis === "X" ? canvas.clientWidth : canvas.clientHeight);
  const place = (event) => clamp(event[`offset${axis}`] / size(), 0, 1);
  const follow = (event) => {
    if (from === null) return;
    const ends = [from, place(event)].sort((a, b) => a - b);
    if (event.type === "pointerup") from = null;
    callback(...ends, from === null);
  };
  canvas.addEventListener("pointerdown", (event) => {
    from = place(event);
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", follow);
  canvas.addEventListener("pointerup", follow);
  canvas.addEventListener("pointercancel", () => (from = null));
}
