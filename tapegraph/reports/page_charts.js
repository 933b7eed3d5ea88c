// What the charts share: axes, and ways to reach each item.

const MARGIN = { left: 62, right: 16, top: 24, bottom: 42 };
const TICK_SPACING = { x: 56, y: 30 };
const KEY_STEPS = {
  ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity,
};

// An empty chart. Its x and y turn a fraction of an axis into pixels.
function newChart(root, xTitle) {
  const { width, height } = root.getBoundingClientRect();
  const x = (fraction) => MARGIN.left + fraction * (width - MARGIN.left - MARGIN.right);
  const y = (fraction) => height - MARGIN.bottom - fraction * (height - MARGIN.top - MARGIN.bottom);
  const add = (tag, attributes, ...children) =>
    root.appendChild(filled(document.createElementNS(root.namespaceURI, tag), attributes, children));
  const text = (left, top, anchor, label) => add("text", { x: left, y: top, "text-anchor": anchor }, label);
  root.replaceChildren();
  text(x(0.5), height - 4, "middle", xTitle);
  const across = {
    mostTicks: Math.max(2, Math.floor((x(1) - x(0)) / TICK_SPACING.x)),
    tick(fraction, label) {
      add("line", { class: "grid", x1: x(fraction), x2: x(fraction), y1: y(0), y2: y(1) });
      text(Math.min(x(fraction), width - textWidth(label) / 2), y(0) + 20, "middle", label);
    },
  };
  const up = {
    mostTicks: Math.floor((y(0) - y(1)) / TICK_SPACING.y),
    tick(fraction, label) {
      add("line", { class: "grid", x1: x(0), x2: x(1), y1: y(fraction), y2: y(fraction) });
      text(x(0) - 6, y(fraction) + 3, "end", label);
    },
  };
  return { x, y, add, text, across, up };
}

// Whole powers of ten around the values. Returns a value's fraction of the axis.
function logAxis(values, axis) {
  const low = Math.floor(smallest(values, Math.log10) - 0.1);
  const high = Math.ceil(largest(values, Math.log10) + 0.15);
  const step = Math.ceil((high - low) / axis.mostTicks);
  for (let power = low; power <= high; power += step) axis.tick((power - low) / (high - low), quantity(10 ** power));
  return (value) => (Math.log10(value) - low) / (high - low);
}

// Hovering, tapping and the arrow keys all lead to an item's tip. An item has an x and a y in the chart.
// `chart` has items(), nearest(x, y), current(), lines(item) and pick(item).
function explorable(root, chart) {
  const under = (event) => {
    const { left, top } = root.getBoundingClientRect();
    return chart.nearest(event.clientX - left, event.clientY - top);
  };
  const visit = (item) => {
    if (!item) return;
    chart.pick(item);
    const { left, top } = root.getBoundingClientRect();
    showTip(chart.lines(item), { clientX: left + item.x, clientY: top + item.y });
  };
  onHover(root, (event) => (under(event) ? showTip(chart.lines(under(event)), event) : hideTip()));
  root.addEventListener("click", (event) => visit(under(event)));
  root.parentNode.addEventListener("focus", ({ target }) => {
    if (target.matches(":focus-visible")) visit(chart.current() ?? chart.items()[0]);
  });
  root.parentNode.addEventListener("keydown", (event) => {
    if (!(event.key in KEY_STEPS) || event.altKey || event.metaKey) return;
    event.preventDefault();
    const items = chart.items();
    visit(items[clamp(items.indexOf(chart.current()) + KEY_STEPS[event.key], 0, items.length - 1)]);
  });
}
