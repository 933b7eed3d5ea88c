// The temporary memory that is in use while each kernel runs.

const memoryChart = byId("memory");
const moments = memory.timeline.map(({ command, bytes }, index) => {
  const served = measured?.kernels[index].served ?? (command === null ? [] : [ops[command]]);
  return { index, bytes, served };
});
// There is none if unused inputs take more, before the first kernel.
const peakMoment = moments.find((moment) => moment.bytes === memory.peak.bytes);
const servedText = ({ served }) => (served.length ? `, for command ${commandTitle(served[0])}` : "");
const peakPlace = peakMoment ? `at kernel ${peakMoment.index}${servedText(peakMoment)}` : "before the first kernel";
let currentMoment = peakMoment;
let columns = [];
let cursor = null;

// 1, 2 or 5 times a power of ten.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(1, least)));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

// Where kernels outnumber pixels, a column shows the fullest of its moments, so that no peak is lost.
function fullestByColumn(shown, count) {
  const fullest = [];
  for (const moment of shown) {
    const column = Math.floor((moment.index * count) / moments.length);
    if (!(fullest[column]?.bytes >= moment.bytes)) fullest[column] = moment;
  }
  return fullest;
}

function drawAreas(chart, fullest, count, style) {
  const outlines = { forward: "", backward: "", update: "" };
  let phase = "forward";
  fullest.forEach((moment, index) => {
    phase = moment.served[0]?.phase ?? phase;
    const [left, right, floor] = [chart.x(index / count), chart.x((index + 1) / count), chart.y(0)];
    outlines[phase] += `M${left} ${floor}V${moment.y}H${right}V${floor}Z`;
  });
  for (const [name, d] of Object.entries(outlines)) chart.add("path", { class: `area ${name} ${style}`, d });
}

function drawPeak(chart) {
  const { x, y, served } = peakMoment;
  const [figure, room] = [`peak ${byteSize(peakMoment.bytes)}`, chart.x(1) - chart.x(0)];
  const place = layerName(scopeOf(peakMoment)) || served[0]?.name;
  const label = place ? `${figure} in ${shortened(place, room - textWidth(`${figure} in `, 600), 600)}` : figure;
  const half = textWidth(label, 600) / 2;
  chart.add("line", { class: "limit", x1: x, x2: x, y1: chart.y(1) - 5, y2: y });
  chart.add("circle", { class: "peak", cx: x, cy: y, r: 4 });
  chart.text(clamp(x, chart.x(0) + half, chart.x(1) - half), chart.y(1) - 9, "middle", label).classList.add("strong");
}

function drawMemory() {
  const chart = newChart(memoryChart, "kernel, in the order that they run");
  if (!moments.length) return;
  const top = report.temporary_bytes * 1.05 || 1;
  const tickBytes = 2 ** Math.max(0, Math.ceil(Math.log2(top / chart.up.mostTicks)));
  for (let bytes = 0; bytes <= top; bytes += tickBytes) chart.up.tick(bytes / top, byteSize(bytes));
  const middle = (index) => (index + 0.5) / moments.length;
  const step = roundStep(moments.length / chart.across.mostTicks);
  for (let index = 0; index < moments.length; index += step) chart.across.tick(middle(index), whole(index));

  for (const moment of moments) [moment.x, moment.y] = [chart.x(middle(moment.index)), chart.y(moment.bytes / top)];
  const count = Math.min(moments.length, Math.ceil(chart.x(1) - chart.x(0)));
  columns = fullestByColumn(moments, count);
  if (openGroup !== program) drawAreas(chart, columns, count, "faded");
  drawAreas(chart, fullestByColumn(moments.filter(isOpen), count), count, "");
  const arena = chart.y(report.temporary_bytes / top);
  chart.add("line", { class: "limit dashed", x1: chart.x(0), x2: chart.x(1), y1: arena, y2: arena });
  if (peakMoment) drawPeak(chart);
  cursor = chart.add("line", { class: "limit cursor", y1: chart.y(0), y2: chart.y(1), visibility: "hidden" });
}

explorable(memoryChart, {
  items: () => moments,
  current: () => currentMoment,
  pick(moment) {
    currentMoment = moment;
    filled(cursor, { x1: moment.x, x2: moment.x, visibility: "visible" }, []);
  },
  nearest(x, y) {
    if (peakMoment && Math.hypot(peakMoment.x - x, peakMoment.y - y) < 10) return peakMoment;
    const gap = (moment) => Math.abs(moment.x - x);
    return [...columns].sort((a, b) => gap(a) - gap(b))[0];
  },
  lines: (moment) => [
    `${byteSize(moment.bytes)} alive${moment === peakMoment ? ", the peak" : ""}`,
    `Kernel ${moment.index}${servedText(moment)}`,
  ],
});

addEventListener("view", drawMemory);
