// The totals: searchable, sortable, and a way to choose plots.

const ROWS_AT_FIRST = 30, ROWS_ADDED = 300;

function peakOf(series) {
  return series.planes ? (series.peak ??= extent(planeOf(series.planes, "most"))[1]) : null;
}

function totalText(series) {
  const {value, unit} = series;
  if (!isKnown(value)) return "–";
  return isTime(series) ? `${full(value * SECONDS_IN.get(unit) * 1000)} ms` : withUnit(full(series.is_count && !unit ? Math.round(value) : value), unit);
}

const TABLE_COLUMNS = [
  {title: "event", isText: true, order: (series) => series.label, cell: (series) => series.label},
  {title: "total", order: (series) => series.value, cell: totalText},
  {title: "95% interval", order: (series) => ((series.high ?? Infinity) - series.low) / Math.abs(series.value) || null, cell: (series) => intervalText(series, series)},
  {title: "coverage", order: (series) => series.coverage, cell: (series) => percent(series.coverage)},
  {title: "rate", order: rateOf, cell: (series) => (rateOf(series) === null ? "" : rateText(series, rateOf(series)))},
  {title: "peak", order: peakOf, cell: (series) => (series.isSilent || columnCount < 2 ? "" : rateText(series, peakOf(series)))},
  {title: "note", isText: true, order: (series) => series.note, cell: (series) => series.note},
];

class Table {
  constructor(timeline) {
    Object.assign(this, {timeline, limit: ROWS_AT_FIRST, sortedBy: null, isReversed: false});
    // A column that would be empty throughout is left out.
    this.columns = TABLE_COLUMNS.filter((column) => column.title === "peak" ? columnCount > 1 : data.series.some(column.cell));
    byId("search").oninput = () => this.draw();
    byId("more").onclick = () => {
      this.limit += ROWS_ADDED;
      this.draw();
    };
    timeline.addEventListener("plots", () => this.draw());
  }

  draw() {
    const found = data.series.filter(matcher(byId("search").value));
    found.sort((a, b) => (a.value === 0) - (b.value === 0));
    if (this.sortedBy) {
      const {order, isText} = this.sortedBy, sign = this.isReversed ? -1 : 1;
      found.sort(isText ? (a, b) => sign * order(a).localeCompare(order(b), "en", {numeric: true})
        : (a, b) => (order(a) === null) - (order(b) === null) || sign * (order(b) - order(a)));
    }
    const head = element("tr", {}, ...this.columns.map((column) => this.heading(column)), element("th"));
    const rows = found.slice(0, this.limit).map((series) => this.row(series));
    byId("table").replaceChildren(element("thead", {}, head), element("tbody", {}, ...rows));
    byId("found").textContent = `${FULL.format(rows.length)} of ${FULL.format(found.length)}`;
    byId("more").hidden = rows.length === found.length;
  }

  heading(column) {
    const onclick = () => {
      Object.assign(this, {sortedBy: column, isReversed: this.sortedBy === column && !this.isReversed});
      this.draw();
    };
    const heading = element("th", {className: column.isText ? "text" : ""}, element("button", {onclick}, column.title));
    if (this.sortedBy === column) heading.ariaSort = Boolean(column.isText) === this.isReversed ? "descending" : "ascending";
    return heading;
  }

  row(series) {
    const cells = this.columns.map((column) => element("td", {className: column.isText ? "text" : ""}, column.cell(series)));
    const shape = series.isSilent || columnCount < 2 ? null : (series.shape ??= sparkline(smoothed(planeOf(series.planes, "value"), 180)));
    const className = this.timeline.plots.has(series) ? "plotted" : "";
    return element("tr", {className, onclick: () => this.timeline.reveal(series)}, ...cells, element("td", {className: "shape"}, shape));
  }
}
