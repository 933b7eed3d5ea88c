// The report as a tree of groups of commands, the group that is open, and the row that is chosen.

const report = JSON.parse(byId("data").textContent);
const { measured, memory, ops } = report;
const hasLayers = ops.some((op) => op.scope);

const MEASURES = [
  { key: "flops", label: "FLOPs", format: quantity },
  { key: "bytes", label: "Bytes", format: byteSize },
  { key: "peak_bytes", label: "At peak", format: byteSize },
  { key: "seconds", label: "Time", format: duration, optional: true },
  { key: "estimated_seconds", label: "Estimate", format: duration, optional: true },
  { key: "recomputed_flops", label: "Recomputed", format: quantity, optional: true },
].filter(({ key, optional }) => !optional || key in (ops[0] ?? {}));

const commandName = (op) => `${op.index} ${op.name}`;

// A layer in a sentence. A Sequential numbers its layers, and a bare number would not read as a name.
function layerName(scope) {
  const letters = [...scope];
  if (letters.length > 90) return `${letters.slice(0, 25).join("")}\u2026${letters.slice(-60).join("")}`;
  return /^\d+$/.test(scope) ? `layer ${scope}` : scope;
}

const commandTitle = (op) => commandName(op) + (op.scope ? ` in ${layerName(op.scope)}` : "");

for (const op of ops) Object.assign(op, { peak_bytes: 0, served: [op], kernels: [] });
for (const tensor of memory.alive_at_peak) {
  tensor.served = tensor.command === null ? [] : [ops[tensor.command]];
  for (const op of tensor.served) op.peak_bytes += tensor.bytes;
}
for (const kernel of measured?.kernels ?? []) {
  // The costliest command comes first, and the kernel goes by it.
  kernel.served = kernel.commands.map((index) => ops[index]).sort((a, b) => b.flops - a.flops);
  for (const op of kernel.served) op.kernels.push(kernel);
}

// A command, a kernel and a tensor all have the commands that they serve, or are made by.
const scopeOf = (row) => row.served[0]?.scope ?? "";
const phaseOf = (row) => row.served[0]?.phase ?? "update";

// Groups

function grouped(members, keyOf) {
  const groups = new Map();
  for (const op of members) {
    const key = keyOf(op);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(op);
  }
  return [...groups.values()];
}

function newGroup(members, fields) {
  const totals = MEASURES.map(({ key }) => [key, sum(members, (op) => op[key])]);
  return { served: members, children: [], ...Object.fromEntries(totals), ...fields };
}

const layerTotals = new Map(report.layers.map((layer) => [layer.name, layer]));
const groupsByAddress = new Map();
const addressOf = (fields) => new URLSearchParams(fields).toString();

// A layer holds layers, and its own commands by opcode. Those hold their commands by shape, and these do not open.
function layerGroup(members, parts, parent) {
  const path = parts.join("/");
  const place = parent ? { layer: path } : {};
  const { parameters, temporary_bytes } = layerTotals.get(path) ?? {};
  const name = parts.at(-1) ?? report.program;
  const title = parent ? layerName(path) : name;
  const layer = newGroup(members, { name, title, parent, place, parameters, temporary_bytes });
  const nextPart = (op) => (op.scope ? op.scope.split("/", report.layer_depth)[parts.length] : undefined);
  layer.children = grouped(members, nextPart).flatMap((inner) =>
    nextPart(inner[0]) === undefined
      ? grouped(inner, (op) => op.phase + op.name).map((alike) => opcodeGroup(alike, layer))
      : [layerGroup(inner, [...parts, nextPart(inner[0])], layer)],
  );
  groupsByAddress.set(addressOf(place), layer);
  return layer;
}

function opcodeGroup(members, parent) {
  const [{ name, phase }] = members;
  const place = { ...parent.place, opcode: name, phase };
  const title = name + (parent.parent ? ` in ${parent.title}` : "");
  const group = newGroup(members, { name, title, parent, place, phase });
  group.children = grouped(members, (op) => String(op.shape)).map((alike) => {
    const shape = shapeText(alike[0].shape);
    return newGroup(alike, { name: shape, title: `${title}, giving ${shape}`, parent: group, phase });
  });
  groupsByAddress.set(addressOf(place), group);
  return group;
}

const isLayer = (group) => !group.phase;
const lineage = (group) => (group ? [...lineage(group.parent), group] : []);
const pathFrom = (outer, group) => lineage(group).slice(lineage(outer).length).map((each) => each.name).join("/");
const program = layerGroup(ops, [], null);

// What is open. It is kept in the address, so that Back, reloading and links work.

let openGroup = program;
let openCommands = new Set(ops);
let sizedBy = MEASURES[0];

const isOpen = (row) => openGroup === program || row.served.some((op) => openCommands.has(op));
const openPlace = () => (openGroup === program ? "" : ` in ${openGroup.title}`);
const hashOf = (group, measure) => "#" + addressOf({ ...group.place, by: measure.key });

function followAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  sizedBy = MEASURES.find(({ key }) => key === fields.get("by")) ?? MEASURES[0];
  fields.delete("by");
  openGroup = groupsByAddress.get(fields.toString()) ?? program;
  openCommands = new Set(openGroup.served);
  announce("view");
}

function showGroup(group) {
  if (group === openGroup) return;
  history.pushState({ closesTo: lineage(group).indexOf(openGroup) }, "", hashOf(group, sizedBy));
  followAddress();
}

// One click may open a layer that lies several deep. Closing undoes that click.
function closeGroup() {
  showGroup(lineage(openGroup.parent)[history.state?.closesTo] ?? openGroup.parent ?? program);
}

function sizeBy(measure) {
  history.replaceState(history.state, "", hashOf(openGroup, measure));
  followAddress();
}

addEventListener("popstate", followAddress);
addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  hideTip();
  // In a filter that holds text, the key clears that.
  if (!(event.target.type === "search" && event.target.value)) closeGroup();
});

// The row whose details show. If it has a dot on the roofline, that is marked too.
let chosenRow = null;

function choose(row) {
  chosenRow = row;
  announce("choice");
}
