// The timeline. A frame draws at most one box per pixel of each track, so its cost does not grow with the trace.

const [GUTTER, AXIS, NARROWEST_NS] = [128, 22, 10];
// A pale colour would not show in a box of one pixel.
const THIN = "#4f7f8c";
const canvas = byId("timeline");
const pen = canvas.getContext("2d");
const makespan = report.makespan_us * 1e3;

// Hues from green to blue, which leaves red for the path and the causes their own colours.
function colorOf(type) {
  const hash = [...type].reduce((hash, letter) => (hash * 31 + letter.codePointAt(0)) % 9973, 7);
  return `hsl(${85 + ((hash * 37) % 150)} 50% ${74 + (hash % 3) * 4}%)`;
}

const steps = timeline.steps.map(([type, name, ops, isCopy, shard, branch, net]) => ({
  label: `${type} ${name}`,
  color: isCopy ? "#cdbde8" : colorOf(type),
  words: [netWords(net) + opWords(ops, type, name), shard === null ? "" : `shard ${shard}`, branch ?? ""].filter(Boolean).join("\n"),
}));

// Each step of the path, and each part of the gaps between them.
function pathSpans() {
  const spans = [];
  let reached = 0;
  const add = (us, look) => {
    if (us > 0) spans.push({ start: reached, end: (reached += us * 1e3), look });
  };
  const addGap = (length) =>
    CAUSES.forEach((cause) => add(length(cause.key), { color: cause.color, label: cause.name, words: `gap: ${cause.name}` }));
  for (const step of report.path) {
    addGap((key) => step.gap[key]);
    const words = netWords(step.net) + opWords(step.ops, step.type, step.name);
    add(step.duration_us, { color: ON_PATH, ink: "#fff", label: step.name, words });
  }
  addGap((key) => report.path.reduce((left, step) => left - step.gap[key], report.gaps[key] - 1e-4));
  return spans;
}

const criticalSpans = [];
const rows = [{ name: "critical path", spans: pathSpans() }];
for (const track of timeline.tracks) {
  const spans = track.spans.map(([start, duration, step, run, place]) => {
    const span = { start, end: start + duration, look: steps[step], run, row: rows.length, isCritical: place !== null };
    if (span.isCritical) criticalSpans[place] = { ...span };
    return span;
  });
  rows.push({ name: track.name, spans });
}
// The latest end so far, which can be searched even where an instant lies inside another span.
for (const spans of [criticalSpans, ...rows.map((row) => row.spans)]) {
  spans.reduce((reach, span) => (span.reach = Math.max(reach, span.end)), -Infinity);
}
// Many tracks get thinner rows, and browsers refuse a canvas that is too tall.
const rowHeight = Math.min(24, Math.max(13, 480 / rows.length), 16000 / devicePixelRatio / rows.length);
const inset = rowHeight / 8;
const view = { from: 0, to: 1 };

const plotWidth = () => Math.max(1, canvas.clientWidth - GUTTER);
let width = plotWidth();
const xOf = (nanos) => GUTTER + ((nanos - view.from) / (view.to - view.from)) * width;
const timeAt = (x) => view.from + ((x - GUTTER) / width) * (view.to - view.from);
const topOf = (row) => AXIS + row * rowHeight;

function firstReaching(spans, nanos, low = 0) {
  for (let high = spans.length; low < high; ) {
    const middle = (low + high) >> 1;
    if (spans[middle].reach < nanos) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Visits the spans in view, leaving out those that end within the pixel where the last one did.
function eachVisible(spans, visit) {
  let at = firstReaching(spans, view.from);
  while (at < spans.length && spans[at].start <= view.to) {
    const left = Math.max(GUTTER - 2, xOf(spans[at].start));
    const right = Math.min(GUTTER + width + 2, xOf(spans[at].end));
    visit(spans[at], left, right, at);
    at = firstReaching(spans, timeAt(Math.floor(right) + 1), at + 1);
  }
}

function drawAxis(height) {
  const rough = ((view.to - view.from) / width) * 110;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(1, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
  const first = Math.ceil(view.from / step);
  for (let count = 0; count <= (view.to - view.from) / step; count++) {
    const tick = (first + count) * step;
    pen.fillStyle = "#e3e7ed";
    pen.fillRect(Math.round(xOf(tick)), 4, 1, height);
    pen.fillStyle = "#5d6675";
    pen.fillText(time(tick, 12), xOf(tick) + 4, 10);
  }
}

function drawSpan({ look }, left, right, row) {
  const size = right - left;
  pen.fillStyle = size < 2 && row > 0 ? THIN : look.color;
  pen.fillRect(left, topOf(row) + inset, size > 4 ? size - 1 : Math.max(size, 1), rowHeight - 2 * inset);
  if (size > 30 && rowHeight > 14) {
    const room = Math.floor((size - 8) / 6.8);
    pen.fillStyle = look.ink ?? "#1d2430";
    const label = look.label.length > room ? `${look.label.slice(0, room - 1)}…` : look.label;
    pen.fillText(label, left + 5, topOf(row) + rowHeight / 2 + 1, size - 8);
  }
}

function drawPath() {
  pen.strokeStyle = ON_PATH;
  pen.lineWidth = 1.5;
  pen.beginPath();
  eachVisible(criticalSpans, (span, left, right, at) => {
    pen.rect(left, topOf(span.row) + inset, Math.max(right - left - 1, 0.5), rowHeight - 2 * inset);
    const before = criticalSpans[at - 1];
    if (before && (right - left > 3 || left - xOf(before.end) > 3) && xOf(before.end) > -1e5) {
      pen.moveTo(xOf(before.end), topOf(before.row + 0.5));
      pen.lineTo(xOf(span.start), topOf(span.row + 0.5));
    }
  });
  pen.stroke();
}

function draw() {
  const height = topOf(rows.length);
  canvas.style.height = `${height}px`;
  width = plotWidth();
  [canvas.width, canvas.height] = [(GUTTER + width) * devicePixelRatio, height * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  drawAxis(height);
  rows.forEach(({ spans }, row) => eachVisible(spans, (span, left, right) => drawSpan(span, left, right, row)));
  drawPath();
  pen.clearRect(0, 0, GUTTER - 2, height);
  rows.forEach(({ name }, row) => {
    pen.fillStyle = row === 0 ? ON_PATH : "#1d2430";
    pen.fillText(name, 0, topOf(row + 0.5) + 1, GUTTER - 8);
  });
  byId("range").textContent = `${time(view.to - view.from)} in view`;
}

function show(from, to) {
  const widest = Math.max(timeline.last - timeline.first, NARROWEST_NS) * 1.1;
  const size = Math.min(Math.max(to - from, NARROWEST_NS), widest);
  const middle = Math.min(Math.max((from + to) / 2, timeline.first), timeline.last);
  Object.assign(view, { from: middle - size / 2, to: middle + size / 2 });
  draw();
}

const showAround = (from, to, margin = 0.01) => show(from - (to - from) * margin, to + (to - from) * margin);
const pan = (part) => show(view.from + (view.to - view.from) * part, view.to + (view.to - view.from) * part);

function zoom(factor, around = (view.from + view.to) / 2) {
  const allowed = Math.max(factor, NARROWEST_NS / (view.to - view.from));
  show(around + (view.from - around) * allowed, around + (view.to - around) * allowed);
}

const xIn = (event) => event.clientX - canvas.getBoundingClientRect().left;

function showTip(event) {
  const [x, y, tip] = [xIn(event), event.clientY - canvas.getBoundingClientRect().top, byId("tip")];
  const spans = rows[Math.floor((y - AXIS) / rowHeight)]?.spans ?? [];
  const under = (slack) => {
    const span = spans[firstReaching(spans, timeAt(x - slack))];
    return x >= GUTTER && span?.start <= timeAt(x + slack) ? span : undefined;
  };
  const span = under(0) ?? under(3);
  tip.hidden = !span;
  if (!span) return;
  const notes = [span.run === undefined ? "" : `, run ${span.run}`, span.isCritical ? ", on the critical path" : ""];
  tip.textContent = `${span.look.words}\n${time(span.end - span.start)}, from ${time(span.start, 7)}${notes.join("")}`;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${event.clientY + 16}px`;
}

let draggedFrom = null;
canvas.addEventListener("pointerdown", (event) => (draggedFrom = event.clientX));
for (const ending of ["pointerup", "pointercancel"]) addEventListener(ending, () => (draggedFrom = null));
addEventListener("pointermove", (event) => {
  if (draggedFrom === null) return;
  pan((draggedFrom - event.clientX) / width);
  draggedFrom = event.clientX;
});
canvas.addEventListener("pointermove", showTip);
canvas.addEventListener("pointerleave", () => (byId("tip").hidden = true));
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
  if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan((event.deltaX * pixels) / width);
  else zoom(1.003 ** (event.deltaY * pixels), timeAt(Math.max(GUTTER, xIn(event))));
  showTip(event);
}, { passive: false });

const [zoomIn, zoomOut] = [() => zoom(0.5), () => zoom(2)];
const keys = { "+": zoomIn, "=": zoomIn, "-": zoomOut, ArrowLeft: () => pan(-0.2), ArrowRight: () => pan(0.2) };
canvas.addEventListener("keydown", (event) => keys[event.key]?.());
byId("zoom-in").onclick = zoomIn;
byId("zoom-out").onclick = zoomOut;
byId("show-run").onclick = () => showAround(0, makespan);
byId("show-all").onclick = () => showAround(timeline.first, timeline.last);
new ResizeObserver(() => plotWidth() !== width && draw()).observe(canvas);
showAround(0, makespan);
