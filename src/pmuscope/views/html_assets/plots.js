// One series over time: its mean, the range of its slices, its error band and its gaps.

const PLOT_HEIGHT = 96, PIXELS_PER_POINT = 2;

// Joins the columns in view into about `count` points. Extremes are kept, and errors add as independent ones.
function pooled(planes, from, to, count) {
  const [value, low, high, least, most] = ["value", "low", "high", "least", "most"].map((name) => planeOf(planes, name));
  const step = Math.max(Math.round((to - from) / count), 1), points = [];
  for (let first = Math.floor(from / step) * step; first < Math.min(to, columnCount); first += step) {
    const end = Math.min(first + step, columnCount);
    const point = {start: first * columnSeconds, end: end * columnSeconds, least: Infinity, most: -Infinity, coverage: 0};
    let known = 0, sum = 0, below = 0, above = 0;
    for (let at = first; at < end; at++) {
      if (!Number.isFinite(value[at])) continue;
      known++;
      sum += value[at];
      below += (value[at] - low[at]) ** 2;
      above += (high[at] - value[at]) ** 2;
      point.least = Math.min(point.least, least[at]);
      point.most = Math.max(point.most, most[at]);
      point.coverage += coverageAt(planes, at);
    }
    const mean = sum / known;
    points.push(Object.assign(point, {
      value: mean, low: mean - Math.sqrt(below) / known, high: mean + Math.sqrt(above) / known, hasGap: known < end - first,
    }));
  }
  return points;
}

function stretches(points, belongs) {
  const found = [[]];
  for (const point of points) {
    if (belongs(point)) found.at(-1).push(point);
    else if (found.at(-1).length) found.push([]);
  }
  return found.filter((stretch) => stretch.length);
}

// Steps along `upper`, and back along `lower` if there is one. NaN parts one stretch from the next.
function outline(points, belongs, upper, lower) {
  const x = [], y = [];
  for (const stretch of stretches(points, belongs)) {
    for (const point of stretch) {
      x.push(point.start, point.end);
      y.push(upper(point), upper(point));
    }
    for (const point of lower ? stretch.reverse() : []) {
      x.push(point.end, point.start);
      y.push(lower(point), lower(point));
    }
    x.push(NaN);
    y.push(NaN);
  }
  return {x, y};
}

class Plot {
  constructor(timeline, series) {
    Object.assign(this, {timeline, series, yRange: new Bokeh.Range1d({start: 0, end: 1}), sources: {}});
    this.figure = timeline.figure({height: PLOT_HEIGHT, y_range: this.yRange, min_border_top: 8, min_border_bottom: 8}, false);
    this.figure.yaxes[0].formatter.doFormat = (ticks) => ticks.map((tick) => numberText(series, tick));
    this.figure.yaxes[0].ticker.desired_num_ticks = 3;
    const line = {line_color: LINE_COLOUR, line_width: 1.25}, area = {line_color: null};
    for (const [name, glyph, look] of [
      ["gaps", "patch", {...area, fill_color: null, hatch_pattern: "/", hatch_color: style("gap"), hatch_scale: 8, hatch_weight: 0.7, hatch_alpha: 0.7}],
      ["range", "patch", {...area, fill_color: LINE_COLOUR, fill_alpha: 0.28}],
      ["band", "patch", {...area, fill_color: style("band"), fill_alpha: 0.4}],
      ["estimated", "line", {...line, line_dash: [2, 3]}],
      ["mean", "line", line],
      ["cuts", "line", {line_color: style("dim"), line_alpha: 0.5, line_dash: [3, 3]}],
    ]) {
      this.sources[name] = new Bokeh.ColumnDataSource({data: {x: [], y: []}});
      this.figure[glyph]({x: {field: "x"}, y: {field: "y"}, source: this.sources[name], ...look});
    }
    this.readout = element("div", {className: "readout"});
    this.holder = element("div", {className: "figure"});
    const close = element("button", {className: "close", title: "Remove this plot", onclick: () => timeline.toggle(series)}, "×");
    const words = series.label.split(/(?<=[:/,.])/).flatMap((word) => [word, element("wbr")]);
    const gutter = element("div", {className: "gutter"}, element("div", {className: "title"}, ...words), this.readout, close);
    this.track = element("div", {className: "track"}, gutter, this.holder);
    this.draw();
  }

  draw() {
    const points = pooled(this.series.planes, ...this.timeline.columns(), this.timeline.frameWidth() / PIXELS_PER_POINT);
    const hasValue = (point) => isKnown(point.value), known = points.filter(hasValue);
    const [least, most] = extent(known.flatMap((point) => [point.least, point.most]));
    // A wide interval may stretch the axis a little, and beyond that runs off the plot.
    const top = Math.min(Math.max(most, extent(known.map((point) => point.high))[1]), most * 1.5) * 1.04 || -least * 0.04 || 1;
    const bottom = least * 1.04 - top * 0.02, clip = (value) => Math.min(Math.max(value, bottom), top);
    this.yRange.setv({start: bottom, end: top});
    const cuts = data.phase_edges.slice(1, -1).map((column) => column * columnSeconds);
    const shapes = {
      gaps: outline(points, (point) => point.hasGap, () => top, () => bottom),
      range: outline(points, hasValue, (point) => clip(point.most), (point) => clip(point.least)),
      band: outline(points, (point) => point.high > point.low, (point) => clip(point.high), (point) => clip(point.low)),
      estimated: outline(points, (point) => hasValue(point) && !point.coverage, (point) => point.value),
      mean: outline(points, (point) => point.coverage > 0, (point) => point.value),
      cuts: {x: cuts.flatMap((time) => [time, time, NaN]), y: cuts.flatMap(() => [bottom, top, NaN])},
    };
    for (const [name, shape] of Object.entries(shapes)) this.sources[name].data = shape;
    const weights = known.reduce((sum, point) => sum + Math.min(point.end, runSeconds) - point.start, 0);
    const mean = known.reduce((sum, point) => sum + point.value * (Math.min(point.end, runSeconds) - point.start), 0) / weights;
    const peak = Math.max(...known.map((point) => point.most));
    this.summary = known.length ? `mean ${rateText(this.series, mean)}, peak ${rateText(this.series, peak)}` : "no data";
    this.point(null);
  }

  point(column) {
    this.readout.textContent = column === null ? this.summary : readout(this.series, column);
  }
}
