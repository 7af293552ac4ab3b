// An axis of clock times, in the reader's own zone.

const TICKS = [...STEPS.filter((step) => ![20 * SECOND, 20 * MINUTE].includes(step)), ...[1, 2, 7, 14, 28, 91].map((days) => days * DAY)];

function formatTick(time, step) {
  const clock = formatStamp(time).slice(11);
  if (clock === "00:00:00.000") return new Date(time).toLocaleDateString("en", { weekday: "short", month: "short", day: "numeric" });
  return clock.slice(0, step >= MINUTE ? 5 : step >= SECOND ? 8 : 12);
}

function drawAxis(axis, [since, until]) {
  const minimum = ((until - since) * 92) / Math.max(axis.clientWidth, 1);
  const step = TICKS.find((tick) => tick >= minimum) ?? Math.ceil(minimum / DAY) * DAY;
  // The zone's offset may change within the span, so each tick is rounded by its own.
  const rounded = (time) => Math.round((time + zoneOffset(time)) / step) * step - zoneOffset(time);
  const labels = [];
  for (let near = since; near < until + step; near += step) {
    const time = rounded(rounded(near));
    if (time < since || time >= until) continue;
    labels.push(element("span", {}, formatTick(time, step)));
    labels.at(-1).style.left = `${(100 * (time - since)) / (until - since)}%`;
  }
  fill(axis, labels);
}
