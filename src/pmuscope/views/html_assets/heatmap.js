// Every series over time, a row each. The picture is a canvas under an empty figure, which gives it its axis and tools.

const NAME_HEIGHT = 13, USUAL_HEAT_HEIGHT = 480, TALLEST_HEAT = 6500, TIME_AXIS_HEIGHT = 24;
const asPixel = ([red, green, blue]) => (255 << 24 | blue << 16 | green << 8 | red) >>> 0;

class HeatMap {
  constructor(timeline) {
    this.timeline = timeline;
    this.canvas = byId("heat-canvas");
    this.figure = timeline.figure({min_border_top: 0, y_range: new Bokeh.Range1d({start: 0, end: 1})}, true);
    this.figure.yaxis.visible = this.figure.ygrid.visible = false;
    this.figure.line({x: [], y: []});
    const silent = data.series.filter((series) => series.isSilent).length;
    byId("silent-count").textContent = plural(silent, "empty row");
    byId("silent-label").hidden = !silent;
    byId("silent").checked = silent === data.series.length || data.series.length <= 24;
    if (data.keys.length) byId("order").value = "given";
    byId("plane").hidden = data.width_ns === data.fine_ns;
    byId("ramp").style.background = `linear-gradient(90deg, ${style("ramp").split(" ").join()})`;
    for (const id of ["filter", "order", "plane", "named", "silent"]) byId(id).oninput = () => this.arrange();
    this.arrange();
  }

  arrange() {
    const query = byId("filter").value;
    this.rows = data.series.filter(matcher(query)).filter((series) => !series.isSilent || byId("silent").checked || query);
    const orders = {
      time: (a, b) => busiestTime(a) - busiestTime(b),
      given: () => 0,
      name: (a, b) => a.label.localeCompare(b.label, "en", {numeric: true}),
    };
    this.rows.sort(orders[byId("order").value]);
    const count = Math.max(this.rows.length, 1);
    const rowHeight = Math.min(Math.max(Math.floor(USUAL_HEAT_HEIGHT / count), byId("named").checked ? NAME_HEIGHT : 2), 22);
    this.height = Math.min(rowHeight * count, byId("named").checked ? TALLEST_HEAT : 2 * USUAL_HEAT_HEIGHT);
    this.figure.height = this.height + TIME_AXIS_HEIGHT;
    this.name();
    this.draw();
  }

  rowAt(event) {
    return this.rows[Math.floor((event.clientY - this.canvas.getBoundingClientRect().top) / this.height * this.rows.length)];
  }

  // Where rows are too thin for all their names, plotted series come first, and then the busiest that fit.
  name() {
    const rowHeight = this.height / this.rows.length, {plots} = this.timeline, tops = [];
    const weight = (series) => (plots.has(series) ? 1e300 : series.is_metric ? 1e200 : Math.abs(series.value ?? 0));
    const names = [];
    for (const [row, series] of [...this.rows.entries()].sort(([, a], [, b]) => weight(b) - weight(a))) {
      const top = Math.max((row + 0.5) * rowHeight - NAME_HEIGHT / 2, 0);
      if (rowHeight < NAME_HEIGHT && tops.some((other) => Math.abs(other - top) < NAME_HEIGHT)) continue;
      tops.push(top);
      const name = Object.assign(nameElement(series.label), {onclick: () => this.timeline.toggle(series)});
      name.classList.toggle("plotted", plots.has(series));
      name.style.top = `${top}px`;
      names.push(name);
    }
    byId("heat-names").replaceChildren(...(names.length ? names : [element("div", {}, "nothing matches")]));
  }

  draw() {
    const {canvas, height, rows} = this, width = this.timeline.frameWidth(), [from, to] = this.timeline.columns();
    const levels = new Int16Array(width * height).fill(-1), rowHeight = height / rows.length;
    rows.forEach((series, row) => {
      if (!series.planes) return;
      const values = planeOf(series.planes, byId("plane").value), [least, most] = (values.range ??= colourRange(values));
      const highest = highestPerPixel(values, from, to, width), top = Math.floor(row * rowHeight) * width;
      for (let x = 0; x < width; x++) {
        // The root keeps a quiet stretch visible beside a burst. Rows that share a line of pixels keep their highest.
        const level = 255 * Math.sqrt(Math.min((highest[x] - least) / (most - least || 1), 1));
        if (level > levels[top + x]) levels[top + x] = level;
      }
      for (let y = 1; y < Math.floor((row + 1) * rowHeight) - top / width; y++) levels.copyWithin(top + y * width, top, top + width);
    });
    const image = new ImageData(width, height), pixels = new Uint32Array(image.data.buffer);
    const colours = Uint32Array.from(RAMP, asPixel), hatch = asPixel(rgbOf(style("gap")));
    for (let y = 0; y < height; y++) {
      if (rowHeight >= NAME_HEIGHT && (y + 1) % rowHeight === 0) continue;
      for (let x = 0, at = y * width; x < width; x++, at++) {
        pixels[at] = levels[at] >= 0 ? colours[levels[at]] : (x + y) % 6 ? 0 : hatch;
      }
    }
    Object.assign(canvas, {width, height}).getContext("2d").putImageData(image, 0, 0);
    canvas.style.height = `${height}px`;
  }
}

// Brief spikes take the top colour without setting the scale, or they would leave the rest of their row dark.
function colourRange(values) {
  const [least, most] = extent(values);
  return [least, Math.min(most, 1.5 * extent(smoothed(values, 200))[1] || most)];
}

// Orders rows by the phase in which they are highest, and within it by how much they keep to it.
function busiestTime(series) {
  if (series.isSilent) return 1e9;
  const means = series.phases.map((mean) => Math.abs(mean ?? 0)), most = Math.max(...means);
  const sum = means.reduce((a, b) => a + b), peak = means.indexOf(most);
  if (means.length === 1) return -Math.log1p(most) / 1000;
  if (Math.min(...means) > 0.6 * most) return means.length + 1 - Math.min(...means) / most;
  return peak + means.reduce((centre, mean, phase) => centre + mean / sum * (phase + 0.5), 0) / means.length;
}
