// The open group as nested boxes, and the trail that leads to it.

const TITLE_HEIGHT = 18;
const LINE_HEIGHT = 14;
const INSET = 3;
const TEXT_MARGIN = 7;
// A layer's name is shortened only if this much of it is left.
const LEAST_NAME_WIDTH = 80;

const treemap = byId("treemap");
let groupOfBox = new Map();
let drawnGroup = program;

// Squarified: a row grows along the shorter side for as long as that makes its boxes more nearly square.
function* tiles(items, value, { left, top, width, height }) {
  const scale = (width * height) / sum(items, value);
  const areas = items.map((item) => value(item) * scale);
  for (let start = 0, end = 0; start < items.length && width >= 1 && height >= 1; start = end) {
    const side = Math.min(width, height);
    const worst = (total, last) => Math.max((side / total) ** 2 * areas[start], (total / side) ** 2 / areas[last]);
    let total = areas[end++];
    while (end < items.length && worst(total + areas[end], end) <= worst(total, end - 1)) total += areas[end++];
    const thickness = total / side;
    const upright = width >= height;
    for (let index = start, along = 0; index < end; index++) {
      const length = areas[index] / thickness;
      yield upright
        ? [items[index], { left, top: top + along, width: thickness, height: length }]
        : [items[index], { left: left + along, top, width: length, height: thickness }];
      along += length;
    }
    if (upright) [left, width] = [left + thickness, width - thickness];
    else [top, height] = [top + thickness, height - thickness];
  }
}

const shareOf = (group) => percent(group[sizedBy.key] / program[sizedBy.key]);

function layerLabel(group, outer, { width, height }) {
  const name = pathFrom(outer, group);
  const room = width - TEXT_MARGIN;
  if (height < TITLE_HEIGHT + 3 * INSET) return "";
  const fitting = [`${name} \u00b7 ${shareOf(group)}`, name].find((text) => textWidth(text, 600) <= room);
  return fitting ?? (room >= LEAST_NAME_WIDTH ? shortened(name, room, 600) : "");
}

function wrapped(text, width) {
  const lines = [];
  for (const word of text.split(" ")) {
    const joins = lines.length && textWidth(`${lines.at(-1)} ${word}`) <= width;
    lines.push(joins ? `${lines.pop()} ${word}` : word);
  }
  return lines;
}

// The most that fits in whole words.
function leafLabel(group, { width, height }) {
  const room = width - TEXT_MARGIN;
  // The colour already says "backward".
  const name = wrapped(group.name.replace("_BACKWARD", "").replaceAll("_", " ").toLowerCase(), room);
  const count = group.served.length > 1 ? [counted(group.served.length, "command")] : [];
  const fits = (lines) => lines.length * LINE_HEIGHT + 3 <= height && lines.every((line) => textWidth(line) <= room);
  return [[...name, shareOf(group), ...count], [...name, shareOf(group)], name, [shareOf(group)], []].find(fits) ?? [];
}

// Layers that hold nothing but one another share a box.
function innermost(group) {
  return group.children.length === 1 && isLayer(group.children[0]) ? innermost(group.children[0]) : group;
}

function drawBoxes(outer, room) {
  const value = (group) => group[sizedBy.key];
  const groups = outer.children.filter(value).sort((a, b) => value(b) - value(a));
  for (const [group, tile] of tiles(groups.map(innermost), value, room)) {
    const { left, top, width, height } = tile;
    if (width < 2 || height < 2) continue;
    const label = isLayer(group) ? layerLabel(group, outer, tile) : leafLabel(group, tile).join("\n");
    const box = html("button", { class: `box ${group.phase ?? "layer"}`, "aria-label": group.title }, label);
    box.tabIndex = outer === openGroup ? 0 : -1;
    box.style.cssText = `left:${left}px;top:${top}px;width:${width - 1}px;height:${height - 1}px`;
    groupOfBox.set(treemap.appendChild(box), group);
    if (!isLayer(group)) continue;
    const [side, head] = label ? [INSET, TITLE_HEIGHT] : [0, 0];
    drawBoxes(group, { left: left + side, top: top + head, width: width - 2 * side, height: height - head - side });
  }
}

// The commands of a closed layer stand for that layer.
const opens = (group) => (isLayer(group) || (group.parent === openGroup && group.place) ? group : group.parent);

function groupLines(group) {
  const [first, ...others] = group.served;
  const figures = MEASURES.map(({ key, label, format }) => `${label}: ${format(group[key])}`);
  const count = others.length || isLayer(group) ? counted(group.served.length, "command") : `command ${first.index}`;
  return [group.title, `${count}, ${shareOf(group)} of the program`, ...figures];
}

function drawTreemap() {
  const hadFocus = treemap.contains(document.activeElement);
  const before = lineage(drawnGroup);
  groupOfBox = new Map();
  treemap.replaceChildren();
  drawBoxes((drawnGroup = openGroup), { left: 0, top: 0, width: treemap.clientWidth, height: treemap.clientHeight });
  if (!groupOfBox.size) treemap.append(html("p", {}, `Nothing here is large enough to draw by "${sizedBy.label}".`));
  MEASURES.forEach((each, index) => byId("measures").children[index].setAttribute("aria-pressed", each === sizedBy));
  if (!hadFocus) return;
  const stops = [...groupOfBox.keys()].filter((box) => box.tabIndex === 0);
  (stops.find((box) => before.includes(groupOfBox.get(box))) ?? stops[0] ?? treemap).focus({ preventScroll: true });
}

function drawTrail() {
  const trail = byId("trail");
  const hadFocus = byId("place").contains(document.activeElement);
  const crumbs = lineage(openGroup).map((group) => button(group.name, () => showGroup(group), { title: group.title }));
  trail.replaceChildren(...crumbs.flatMap((crumb) => ["/", crumb]).slice(1));
  byId("close").hidden = openGroup === program;
  trail.scrollLeft = trail.scrollWidth;
  if (hadFocus) crumbs.at(-1).focus({ preventScroll: true });
  const figures = MEASURES.map(({ key, label, format }) => `${label} ${format(openGroup[key])}`);
  byId("open-totals").textContent = [counted(openGroup.served.length, "command"), ...figures].join(" \u00b7 ");
}

onHover(treemap, (event) => {
  const group = groupOfBox.get(event.target);
  if (group) showTip(groupLines(group), event);
  else hideTip();
});
treemap.addEventListener("focusin", ({ target }) => {
  if (!groupOfBox.has(target) || !target.matches(":focus-visible")) return;
  const { left, top } = target.getBoundingClientRect();
  showTip(groupLines(groupOfBox.get(target)), { clientX: left, clientY: top + INSET });
});
treemap.addEventListener("click", (event) => {
  const group = groupOfBox.get(event.target);
  if (!group) return;
  showGroup(opens(group));
  // A click by the keyboard has no place, and the focus has its own tip.
  if (event.detail) showTip(groupLines(group), event);
});
byId("close").addEventListener("click", closeGroup);
for (const each of MEASURES) byId("measures").append(button(each.label, () => sizeBy(each)));
addEventListener("view", drawTreemap);
addEventListener("view", drawTrail);
