// What the page's parts share. Names come from a file, so they only ever become text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const largest = (items, value) => items.reduce((most, item) => Math.max(most, value(item)), -Infinity);
const smallest = (items, value) => -largest(items, (item) => -value(item));
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) node.append(child);
  return node;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

function button(label, action, attributes = {}) {
  const node = html("button", attributes, label);
  node.addEventListener("click", action);
  return node;
}

// What changes above a node must not pull it from under the pointer.
function holdingStill(node, change) {
  const before = node.getBoundingClientRect().top;
  change();
  scrollBy(0, node.getBoundingClientRect().top - before);
}

// The parts tell each other of two things: "view" if the open layer or the width changes, and "choice".
const announce = (what) => dispatchEvent(new Event(what));

let pageWidth = innerWidth;
addEventListener("resize", () => {
  // A phone's height changes with every scroll.
  if (innerWidth === pageWidth) return;
  pageWidth = innerWidth;
  announce("view");
});

// Numbers

function scaled(value, base, units) {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= base;
  return Number(value.toPrecision(3)) + units[unit];
}

const quantity = (value) => scaled(value, 1000, ["", "k", "M", "G", "T", "P", "E"]);
const byteSize = (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"]);
const duration = (seconds) => scaled(seconds * 1e6, 1000, [" \u00b5s", " ms", " s"]);
const percent = (fraction) => (100 * (fraction || 0)).toFixed(fraction >= 0.9995 ? 0 : 1) + "%";
const giga = (rate) => quantity(rate / 1e9);
const perSecond = (value, unit) => scaled(value, 1000, [" ", " k", " M", " G", " T", " P"]) + `${unit}/s`;
const whole = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const firstFew = (items) => items.slice(0, 8).join(", ") + (items.length > 8 ? ", \u2026" : "");
const shapeText = (shape) => shape.join(" \u00d7 ") || "scalar";

// Text in a chart

const ruler = document.createElement("canvas").getContext("2d");

function textWidth(text, weight = 400) {
  ruler.font = `${weight} 11px system-ui, sans-serif`;
  return ruler.measureText(text).width;
}

// The end of a path says most, so a long one loses its start.
function shortened(text, width, weight) {
  if (textWidth(text, weight) <= width) return text;
  const kept = [...text].slice(-Math.ceil(width / 2));
  while (kept.length && textWidth("\u2026" + kept.join(""), weight) > width) kept.shift();
  return "\u2026" + kept.join("");
}

// The tooltip, which a mouse, a finger and the keyboard all get

function showTip(lines, { clientX, clientY }) {
  const tip = byId("tip");
  tip.textContent = lines.join("\n");
  tip.hidden = false;
  tip.style.left = 0;
  const below = clientY + 18 + tip.offsetHeight < innerHeight;
  tip.style.left = scrollX + clamp(clientX + 14, 4, document.documentElement.clientWidth - tip.offsetWidth - 4) + "px";
  tip.style.top = scrollY + (below ? clientY + 18 : Math.max(0, clientY - 14 - tip.offsetHeight)) + "px";
}

function hideTip() {
  byId("tip").hidden = true;
}

// A finger leaves at the end of every tap, so its tip stays until the next.
function onHover(node, enter, leave = hideTip) {
  node.addEventListener("pointermove", (event) => event.pointerType !== "touch" && enter(event));
  node.addEventListener("pointerleave", (event) => event.pointerType !== "touch" && leave());
}

addEventListener("pointerdown", hideTip);
addEventListener("focusout", hideTip);
addEventListener("view", hideTip);
