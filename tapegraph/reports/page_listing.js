// A table that sorts, filters, narrows to the open group, and shows as many columns as fit.

const MOST_MORE_ROWS = 1000;
const MOST_STRETCH = 130;
// Longer text may be cut short in its cell.
const SHORT_TEXT = 20;
const natural = new Intl.Collator("en", { numeric: true }).compare;
const compare = (a, b) => (typeof a === "string" ? natural(a, b) : a - b);

const stretches = (column) => ["name", "path"].includes(column.style);

// The columns of lowest rank that fit, and always those of rank 0.
function fittingColumns(all, room) {
  const kept = [];
  for (const column of [...all].sort((a, b) => a.rank - b.rank)) {
    if (!column.rank || sum([...kept, column], (each) => each.width) <= room) kept.push(column);
  }
  return all.filter((column) => kept.includes(column));
}

// A column has a label, text(row), value(row) to sort by, a least width, a rank and a style.
// The listing has:
//   rows(filtering)  those of the open group
//   status(rows)     what they add up to
//   search(row)      what the filter looks through, if there is one
//   details(row)     what a click on a row adds to its figures; or else activate(row), what the click does
class Listing {
  constructor(id, settings) {
    Object.assign(this, { example: "Filter", phase: phaseOf, details: () => [], activate: this.toggle }, settings);
    this.section = byId(id);
    this.rising = !this.order.falling;
    this.shown = this.firstRows;
    this.filter = html("input", { type: "search", placeholder: this.example, "aria-label": `Filter the ${id}` });
    this.filter.hidden = !this.search;
    this.count = html("p", { role: "status" });
    [this.head, this.body] = [html("tr", {}), html("tbody", {})];
    this.more = button("", () => this.showMore(), { class: "more" });
    this.table = html("table", { tabindex: -1 }, html("thead", {}, this.head), this.body);
    const bar = html("div", { class: "bar" }, html("h2", {}, this.title), this.filter);
    this.section.append(bar, this.count, this.table, this.more, html("p", {}, this.note));
    this.section.hidden = false;
    this.filter.addEventListener("input", () => this.filtered());
    addEventListener("view", () => this.drawAll());
    addEventListener("choice", () => this.drawDetails());
  }

  drawAll() {
    this.section.style.minHeight = "";
    const room = this.count.clientWidth;
    this.visible = fittingColumns(this.columns, room);
    // Spare room goes to names first. The browser shares out the rest.
    const spare = (room - sum(this.visible, (column) => column.width)) / this.visible.filter(stretches).length;
    const widthOf = (column) => column.width + (stretches(column) ? Math.min(spare, MOST_STRETCH) : 0);
    const focused = [...this.head.children].findIndex((heading) => heading.contains(document.activeElement));
    this.head.replaceChildren(...this.visible.map((column) => this.heading(column, widthOf(column))));
    this.head.children[focused]?.firstChild.focus({ preventScroll: true });
    this.drawRows();
  }

  heading(column, width) {
    const sort = () => {
      this.rising = column === this.order ? !this.rising : !column.falling;
      this.order = column;
      this.drawRows();
    };
    const side = ["number", "share"].includes(column.style) ? "number" : "";
    return html("th", { class: side, style: `width:${Math.floor(width)}px` }, button(column.label, sort));
  }

  filtered() {
    // If the page got shorter than the window's end, it would scroll under the hands that type.
    const { top, height } = this.section.getBoundingClientRect();
    this.section.style.minHeight = Math.min(height, innerHeight - top) + "px";
    this.shown = this.firstRows;
    this.drawRows();
  }

  drawRows() {
    const query = this.filter.value.trim();
    const [all, matches] = [this.rows(Boolean(query)), matcher(query)];
    const { value } = this.order;
    this.kept = all.filter((row) => !query || matches(this.search(row)));
    this.kept.sort((a, b) => (this.rising ? 1 : -1) * compare(value(a), value(b)));
    this.largestShare = this.share && largest(all, this.share);
    const hadFocus = this.body.contains(document.activeElement);
    this.lines = new Map(this.kept.slice(0, this.shown).map((row) => [row, this.line(row)]));
    this.body.replaceChildren();
    filled(this.body, {}, this.lines.values());
    if (hadFocus) this.focus(this.kept[0]);
    this.drawDetails();

    const hidden = this.kept.length - this.shown;
    this.more.hidden = hidden <= 0;
    const offer = hidden > MOST_MORE_ROWS ? `${whole(MOST_MORE_ROWS)} more` : `all ${whole(this.kept.length)}`;
    this.more.textContent = `Show ${offer}`;
    const found = query ? `${whole(this.kept.length)} of ` : "";
    const total = this.kept.length ? `, ${this.status(this.kept)}` : "";
    this.count.textContent = found + counted(all.length, this.noun) + openPlace() + total;
    this.visible.forEach((column, index) => {
      const direction = column !== this.order ? "none" : this.rising ? "ascending" : "descending";
      this.head.children[index].setAttribute("aria-sort", direction);
    });
  }

  line(row) {
    // Where the layer has no column, it goes under the name.
    const layer = this.columns.find((column) => column.style === "path" && !this.visible.includes(column));
    const path = (text) => html("div", { class: "tail" }, html("bdi", {}, text));
    const cells = this.visible.map((column) => {
      const text = column.text(row);
      const cell = html("td", { class: column.style });
      if (text.length > SHORT_TEXT) cell.title = text;
      if (column.style === "share") cell.style.setProperty("--width", this.share(row) / this.largestShare || 0);
      if (column.style !== "name") return filled(cell, {}, [column.style === "path" ? path(text) : text]);
      const breakable = text.split(/(?<=_)/).flatMap((part) => [part, html("wbr", {})]);
      const under = layer?.text(row) ? [path(layerName(layer.text(row)))] : [];
      return filled(cell, {}, [html("button", {}, ...breakable), ...under]);
    });
    const line = html("tr", { class: this.phase(row) }, ...cells);
    line.addEventListener("click", () => this.activate(row));
    onHover(line, () => markDot(row), () => markDot(chosenRow));
    return line;
  }

  toggle(row) {
    holdingStill(this.lines.get(row), () => choose(row === chosenRow ? null : row));
  }

  drawDetails() {
    this.body.querySelector(".details")?.remove();
    if (this.activate !== this.toggle) return;
    for (const [row, line] of this.lines) line.querySelector("button").setAttribute("aria-expanded", row === chosenRow);
    const line = this.lines.get(chosenRow);
    if (!line) return;
    const isUnseen = (column) => column.text(chosenRow).length > (this.visible.includes(column) ? SHORT_TEXT : 0);
    const [unseen, details] = [this.columns.filter(isUnseen), this.details(chosenRow)];
    const figures = (unseen.length || details.length ? unseen : this.columns).map((column) =>
      html("div", {}, html("dt", {}, column.label), html("dd", {}, column.text(chosenRow))),
    );
    const cell = html("td", { colspan: this.visible.length }, html("dl", {}, ...figures), ...details);
    line.after(html("tr", { class: "details" }, cell));
  }

  focus(row) {
    (this.lines.get(row)?.querySelector("button") ?? this.table).focus({ preventScroll: true });
  }

  showMore() {
    const firstNew = this.kept[this.shown];
    this.shown += MOST_MORE_ROWS;
    this.drawRows();
    this.focus(firstNew);
  }

  reveal(row) {
    if (!this.kept.includes(row)) {
      this.filter.value = "";
      this.drawRows();
    }
    this.shown = Math.max(this.shown, this.kept.indexOf(row) + 1);
    this.drawRows();
    this.lines.get(row).scrollIntoView({ block: "center" });
    this.focus(row);
  }
}
