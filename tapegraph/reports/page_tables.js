// The page's tables. This part comes last, and draws the page.

function textColumn(label, text, width, rank, style = "") {
  return { label, text, value: text, width, rank, style };
}

function numberColumn(label, key, format, rank, width = 76) {
  const value = typeof key === "string" ? (row) => row[key] : key;
  return { label, text: (row) => format(value(row)), value, width, rank, style: "number", falling: true };
}

const nameColumn = (label, text) => textColumn(label, text, 170, 0, "name");
const shareColumn = (share, rank) => ({ ...numberColumn("Share", share, percent, rank, 68), style: "share" });
const indexColumn = { ...numberColumn("#", "index", String, 4, 58), falling: false };
const layerColumn = textColumn("Layer", scopeOf, 150, 3, "path");
const phaseColumn = textColumn("Phase", phaseOf, 80, 8);
const layerColumns = hasLayers ? [layerColumn] : [];

function shapeColumn(label, rank) {
  const elements = (row) => row.shape.reduce((product, size) => product * size, 1);
  return { ...numberColumn(label, elements, String, rank, 170), text: (row) => shapeText(row.shape) };
}

const flopShare = (row) => row.flops / program.flops || 0;
const flopsStatus = (rows) => `with ${percent(sum(rows, flopShare))} of the program's FLOPs`;
const flopsColumn = numberColumn("FLOPs", "flops", quantity, 0, 68);
const bytesColumn = numberColumn("Bytes", "bytes", byteSize, 5);
const optionalColumns = MEASURES.filter(({ optional }) => optional).map(({ key, label, format }, index) =>
  numberColumn(label, key, format, 1 + index, Math.max(76, 30 + 8 * label.length)),
);
const FLOP_SHARE = "Share is a row's part of the whole program's FLOPs.";

function searchable(row, ...words) {
  const ofCommands = row.served.flatMap((op) => [op.index, op.name, op.scope, op.phase, ...synonymsOf(op.name)]);
  return { words: [...words, ...ofCommands], shapes: row.shape ? [row.shape] : row.served.map((op) => op.shape) };
}

function rooflineDetails(row) {
  const dot = points.has(row)
    ? button("Show its dot on the roofline", showDot, { class: "more" })
    : html("p", {}, "It has no dot on the roofline, as it has no FLOPs or takes next to no time.");
  return [html("div", {}, boundInWords(row)), dot];
}

function kernelListing() {
  const time = numberColumn("Time", "seconds", duration, 0);
  const share = (kernel) => kernel.share;
  const commands = nameColumn("Commands", (kernel) => kernel.served.map(commandName).join(", ") || "(none)");
  const isShared = (kernel) => openGroup !== program && kernel.served.some((op) => !openCommands.has(op));
  return new Listing("kernels", {
    title: "Kernels",
    noun: "kernel",
    example: "Filter: matmul, 8x64, layer",
    note:
      "A kernel serves one command, or several that are fused. Share is its part of all kernels' time. Roof is its " +
      "speed as a part of what the roofline allows, and Bound is what sets that limit. Click a row for the reasons.",
    firstRows: 12,
    rows: () => measured.kernels.filter(isOpen),
    share,
    status(rows) {
      const shared = rows.filter(isShared).length;
      const fused = shared ? `; ${whole(shared)} also fused with commands outside it` : "";
      return `with ${percent(sum(rows, share))} of the program's time${fused}`;
    },
    search: (kernel) => searchable(kernel, kernel.kernel, kernel.bound),
    details: rooflineDetails,
    order: time,
    columns: [
      indexColumn,
      commands,
      textColumn("Kernel", (kernel) => kernel.kernel, 110, 6),
      ...layerColumns,
      phaseColumn,
      time,
      shareColumn(share, 2),
      numberColumn("GFLOP/s", "flops_per_second", giga, 7, 84),
      numberColumn("GB/s", "bytes_per_second", giga, 7, 64),
      numberColumn("Roof", "roofline_share", percent, 2, 64),
      textColumn("Bound", (kernel) => kernel.bound, 74, 1),
    ],
  });
}

function commandListing() {
  const kernelsOf = (op) => {
    const text = (kernel) => `${kernel.index} ${kernel.kernel} (${duration(kernel.seconds)})`;
    const listed = `Kernels: ${firstFew(op.kernels.map(text))}`;
    return [html("div", {}, op.kernels.length ? listed : "It needs no kernel of its own.")];
  };
  return new Listing("commands", {
    title: "Commands",
    noun: "command",
    example: "Filter: matmul, 8x64, layer",
    note: `A command is one recorded operation. Bytes are those that it reads and writes. ${FLOP_SHARE}`,
    firstRows: 50,
    rows: () => openGroup.served,
    share: flopShare,
    status: flopsStatus,
    search: searchable,
    details: measured ? kernelsOf : rooflineDetails,
    order: indexColumn,
    columns: [
      indexColumn,
      nameColumn("Opcode", (op) => op.name),
      ...layerColumns,
      phaseColumn,
      shapeColumn("Output", 4),
      numberColumn("Params", "parameters", quantity, 6),
      flopsColumn,
      shareColumn(flopShare, 2),
      bytesColumn,
      numberColumn("FLOP/B", "intensity", quantity, 7),
      ...optionalColumns,
    ],
  });
}

function layerListing() {
  const inside = (layer, deeply) =>
    layer.children.filter(isLayer).flatMap((inner) => [inner, ...(deeply ? inside(inner, true) : [])]);
  const name = (layer) => pathFrom(openGroup, layer);
  const position = { ...numberColumn("#", (layer) => layer.served[0].index, String, 8, 58), falling: false };
  return new Listing("layers", {
    title: "Layers",
    noun: "layer",
    note:
      "Click a row to open its layer. # is its first command. Memory is the most that its temporaries take at one " +
      `time, and At peak what they take at the program's peak. ${FLOP_SHARE}`,
    firstRows: 12,
    rows: (filtering) => inside(openGroup, filtering),
    phase: () => "",
    share: flopShare,
    status: (rows) => flopsStatus([...new Set(rows.flatMap((layer) => layer.served))]),
    search: (layer) => ({ words: [layer.place.layer], shapes: [] }),
    activate: (layer) => holdingStill(byId("layers"), () => showGroup(layer)),
    order: position,
    columns: [
      position,
      nameColumn("Layer", name),
      numberColumn("Params", "parameters", quantity, 4),
      flopsColumn,
      shareColumn(flopShare, 2),
      numberColumn("Bytes", "bytes", byteSize, 7),
      numberColumn("Memory", "temporary_bytes", byteSize, 3, 84),
      numberColumn("At peak", "peak_bytes", byteSize, 6, 84),
      ...optionalColumns,
    ],
  });
}

function tensorListing() {
  const name = ({ kind, id, served: [op] }) =>
    op ? `${commandName(op)} ${kind === "partial" ? "partial result" : kind}` : `${kind} ${id ?? ""}`;
  const share = (tensor) => tensor.bytes / memory.peak.bytes;
  const bytes = { ...bytesColumn, rank: 0 };
  return new Listing("tensors", {
    title: `Alive at the peak of ${byteSize(memory.peak.bytes)}`,
    noun: "tensor",
    note: `The peak comes ${peakPlace}. Share is a tensor's part of it. A workspace is a kernel's scratch memory.`,
    firstRows: 8,
    rows: () => memory.alive_at_peak.filter(isOpen),
    phase: (tensor) => tensor.served[0]?.phase ?? "",
    share,
    status: (rows) => `with ${byteSize(sum(rows, (tensor) => tensor.bytes))}`,
    search: (tensor) => searchable(tensor, tensor.kind, tensor.id ?? ""),
    order: bytes,
    columns: [
      nameColumn("Tensor", name),
      ...layerColumns,
      textColumn("Id", (tensor) => tensor.id ?? "", 210, 5),
      shapeColumn("Shape", 2),
      bytes,
      shareColumn(share, 1),
    ],
  });
}

function totalsListing(id, label, key, settings) {
  return new Listing(id, {
    title: `By ${label.toLowerCase()}`,
    noun: label.toLowerCase(),
    note: FLOP_SHARE,
    firstRows: 8,
    rows: () => grouped(openGroup.served, (op) => op[key]).map((alike) => newGroup(alike, { name: alike[0][key] })),
    phase: ({ served }) => (served.every((op) => op.phase === served[0].phase) ? served[0].phase : ""),
    share: flopShare,
    status: flopsStatus,
    order: flopsColumn,
    columns: [
      nameColumn(label, (total) => total.name),
      numberColumn("Commands", (total) => total.served.length, whole, 6, 100),
      flopsColumn,
      shareColumn(flopShare, 2),
      bytesColumn,
      ...optionalColumns,
    ],
    ...settings,
  });
}

const commands = commandListing();
const plottedListing = measured ? kernelListing() : commands;
const showPlottedRow = (row) => plottedListing.reveal(row);
if (hasLayers) layerListing();
tensorListing();
totalsListing("opcodes", "Opcode", "name", {
  search: ({ name }) => ({ words: [name, ...synonymsOf(name)], shapes: [] }),
});
totalsListing("phases", "Phase", "phase");
followAddress();
