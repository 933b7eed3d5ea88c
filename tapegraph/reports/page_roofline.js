// The roofline: the kernels if they were measured, and else the commands at their best.

const DOT_RADIUS = { least: 2.5, most: 6.5 };
const REACH = 20;
const ABOVE_ROOF = {
  "fewer flops": "It beats the roof by doing fewer FLOPs than are counted, as with Winograd's algorithm or padding.",
  cache: "It beats the roof because its data may lie in a cache.",
  unexplained: "Nothing explains that, so the roof is too low.",
};

const roofline = byId("roofline");
const plotted = measured?.kernels ?? ops;
// By row, the slowest first.
let points = new Map();
let ring = null;

function roofRates() {
  if (measured) return [measured.roofline.flops_per_second, measured.roofline.bytes_per_second];
  return [byId("assumed-flops").value * 1e9, byId("assumed-bytes").value * 1e9];
}

const kernelTitle = (kernel) =>
  `Kernel ${kernel.index}, ${kernel.kernel}` + (kernel.served.length ? `, for ${commandTitle(kernel.served[0])}` : "");
const plottedTitle = measured ? kernelTitle : commandTitle;

function boundInWords(row) {
  const [peak, bandwidth] = roofRates();
  const [computing, moving] = [row.flops / peak, row.bytes / bandwidth];
  const words = {
    compute: `Bound by compute: ${quantity(row.flops)} FLOPs take ${duration(computing)} at the roof's rate.`,
    memory: `Bound by memory: moving ${byteSize(row.bytes)} takes ${duration(moving)} at the roof's rate.`,
    launch: "Bound by its launch: it has so little work that starting it takes longer.",
  };
  if (!measured) return words[computing > moving ? "compute" : "memory"];
  const took = `It took ${duration(row.seconds)}, at ${percent(row.roofline_share)} of the roof.`;
  const sentences = [words[row.bound], took];
  if (row.above_roof) sentences.push(ABOVE_ROOF[row.above_roof]);
  else if (row.bound !== "launch" && row.roofline_share < 0.5) {
    sentences.push("The rest goes to what is not counted, such as strided reads, costly functions or idle threads.");
  }
  return sentences.join(" ");
}

function timedPoints(roofAt) {
  const all = plotted.filter((row) => isOpen(row) && row.flops && row.bytes).map((row) => {
    const intensity = row.flops / row.bytes;
    const rate = measured ? row.flops_per_second : roofAt(intensity);
    return { row, intensity, rate, seconds: row.flops / rate };
  });
  const timed = all.filter((point) => point.rate).sort((a, b) => b.seconds - a.seconds);
  const total = sum(timed, (point) => point.seconds);
  // Dots that take next to no time would only stretch the axes.
  return timed.filter((point) => point.seconds * Math.max(1e4, timed.length) >= total);
}

// A point that would touch a slower one's dot joins it, so no dot hides another.
function drawDots(chart, placed) {
  const dots = [];
  for (const point of placed) {
    const r = DOT_RADIUS.least + (DOT_RADIUS.most - DOT_RADIUS.least) * Math.sqrt(point.seconds / placed[0].seconds);
    point.dot = dots.find((dot) => Math.hypot(dot.x - point.x, dot.y - point.y) < dot.r + r);
    if (!point.dot) dots.push((point.dot = { x: point.x, y: point.y, r, points: [] }));
    point.dot.points.push(point);
  }
  for (const { x, y, r, points: [first, ...others] } of dots) {
    chart.add("circle", { class: `dot ${phaseOf(first.row)}${others.length ? " several" : ""}`, cx: x, cy: y, r });
  }
}

function drawRoofline() {
  const [peak, bandwidth] = roofRates();
  const ridge = peak / bandwidth;
  if (![peak, bandwidth, ridge].every((value) => value > 0 && value < Infinity)) return;
  const roofAt = (intensity) => Math.min(peak, intensity * bandwidth);
  const timed = timedPoints(roofAt);
  const chart = newChart(roofline, "FLOPs a byte");
  const intensities = [ridge / 10, ridge * 2, ...timed.map((point) => point.intensity)];
  const corners = [smallest(intensities, Number), ridge, largest(intensities, Number)];
  const across = logAxis(intensities, chart.across);
  const up = logAxis([...corners.map(roofAt), ...timed.map((point) => point.rate)], chart.up);
  const place = (intensity, rate) => [chart.x(across(intensity)), chart.y(up(rate))];
  const roof = [...corners.map((intensity) => place(intensity, roofAt(intensity))), [chart.x(1), chart.y(up(peak))]];
  chart.add("polyline", { class: "limit", points: roof.join(" ") });
  chart.text(0, 0, "middle", "FLOP/s").setAttribute("transform", `translate(12 ${chart.y(0.5)}) rotate(-90)`);
  chart.text(chart.x(1), chart.y(1) - 9, "end", `roof: ${perSecond(bandwidth, "B")}, ${perSecond(peak, "FLOP")}`);
  for (const point of timed) [point.x, point.y] = place(point.intensity, point.rate);
  points = new Map(timed.map((point) => [point.row, point]));
  drawDots(chart, timed);
  ring = chart.add("circle", { class: "ring", r: DOT_RADIUS.most + 3 });
  drawChoice();
}

function markDot(row) {
  const point = points.get(row);
  filled(ring, point ? { visibility: "visible", cx: point.dot.x, cy: point.dot.y } : { visibility: "hidden" }, []);
}

function drawChoice() {
  const readout = byId("readout");
  const hadFocus = readout.contains(document.activeElement);
  const point = points.get(chosenRow);
  markDot(chosenRow);
  if (!point) return readout.replaceChildren();
  const neighbours = point.dot.points;
  const next = neighbours[(neighbours.indexOf(point) + 1) % neighbours.length];
  const actions = [button("Show its row", () => showPlottedRow(point.row), { class: "more" })];
  if (next !== point) {
    const label = `Next in this dot (${neighbours.indexOf(point) + 1} of ${whole(neighbours.length)})`;
    actions.push(button(label, () => choose(next.row), { class: "more" }));
  }
  readout.replaceChildren(html("b", {}, plottedTitle(point.row)), html("div", {}, boundInWords(point.row)), ...actions);
  if (hadFocus) actions.at(-1).focus({ preventScroll: true });
}

function showDot() {
  roofline.scrollIntoView({ block: "center" });
  roofline.parentNode.focus({ preventScroll: true });
}

explorable(roofline, {
  items: () => [...points.values()],
  current: () => points.get(chosenRow),
  pick: (point) => choose(point.row),
  nearest(x, y) {
    const gap = ({ dot }) => Math.hypot(dot.x - x, dot.y - y) - dot.r;
    const near = [...points.values()].filter((point) => gap(point) < REACH);
    return near.sort((a, b) => gap(a) - gap(b))[0];
  },
  lines(point) {
    const others = point.dot.points.filter((each) => each !== point).map((each) => each.row.index);
    const shared = others.length ? [`${whole(others.length)} more in this dot: ${firstFew(others)}`] : [];
    return [plottedTitle(point.row), boundInWords(point.row), ...shared];
  },
});

const onGpu = report.device.startsWith("cuda");
byId(measured ? "assumed" : "measured-note").hidden = true;
byId("assumed-note").hidden = Boolean(measured);
byId("assumed-flops").value = onGpu ? 20000 : 100 * report.threads;
byId("assumed-bytes").value = onGpu ? 1000 : 20;
byId("assumed").addEventListener("input", drawRoofline);
addEventListener("view", drawRoofline);
addEventListener("choice", drawChoice);
