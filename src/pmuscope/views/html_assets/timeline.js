// The phases, the regions' lanes, the heat map and the plots, all on one time axis.

const AXIS_WIDTH = parseInt(style("axis")), RIGHT_MARGIN = parseInt(style("margin"));
const CLICK_PIXELS = 4, FEWEST_COLUMNS_IN_VIEW = 8;

class Timeline extends EventTarget {
  constructor() {
    super();
    this.plots = new Map();
    this.shortest = Math.min(columnSeconds * FEWEST_COLUMNS_IN_VIEW, runSeconds);
    this.range = {start: 0, end: runSeconds};
    this.heat = new HeatMap(this);
    addEventListener("resize", () => this.drawSoon());
    this.listen();
    this.drawLanes();
    const isReduced = data.width_ns > data.fine_ns;
    byId("legend-range").textContent = `lowest to highest ${duration(data.fine_ns / 1e9)}`;
    byId("footer").append(isReduced ? ` The timeline has columns of ${duration(columnSeconds)}; for more detail, export it.` : "");
  }

  async show(plotted) {
    const views = [Bokeh.Plotting.show(this.heat.figure, byId("heat-figure")), ...plotted.map((series) => this.add(series))];
    this.plotsChanged();
    await Promise.all((await Promise.all(views)).map((view) => view.ready));
  }

  // Borders are fixed, so that the frames line up with one another and with the canvases.
  figure(options, hasTimeAxis) {
    const zoom = new Bokeh.BoxZoomTool({dimensions: "width"});
    const wheel = new Bokeh.WheelZoomTool({dimensions: "width", modifiers: {ctrl: true}, maintain_focus: false});
    // Each figure is a document of its own, so that plots can come and go, and so has its own copy of the range.
    const range = new Bokeh.Range1d({...this.range, bounds: [0, runSeconds]});
    range.on_change([range.properties.start, range.properties.end], () => {
      if (range.start !== this.range.start || range.end !== this.range.end) this.zoom(range.start, range.end);
    });
    const figure = Bokeh.Plotting.figure({
      x_range: range, tools: [zoom, wheel], active_drag: zoom, active_scroll: wheel, toolbar_location: null,
      sizing_mode: "stretch_width", background_fill_color: null, border_fill_color: null, outline_line_color: null,
      min_border_left: AXIS_WIDTH, min_border_right: RIGHT_MARGIN, min_border_bottom: TIME_AXIS_HEIGHT, ...options,
    });
    for (const axis of [...figure.xaxes, ...figure.yaxes]) {
      axis.setv({
        axis_line_color: null, major_tick_line_color: style("rule"), major_tick_in: 0, major_tick_out: 3,
        minor_tick_line_color: null, major_label_standoff: 3, major_label_text_color: style("dim"),
        major_label_text_font: getComputedStyle(document.body).fontFamily, major_label_text_font_size: "10px",
      });
    }
    figure.xaxis.visible = hasTimeAxis;
    figure.xaxes[0].ticker.desired_num_ticks = 10;
    figure.xaxes[0].formatter.doFormat = (ticks) => ticks.map((tick) => instant(tick, ticks[1] - ticks[0] || tick || 1));
    figure.xgrid.visible = false;
    figure.ygrid.grid_line_color = style("raised");
    return figure;
  }

  frameWidth() {
    return Math.max(byId("heat-figure").clientWidth - AXIS_WIDTH - RIGHT_MARGIN, 1);
  }

  columns() {
    return [Math.max(this.range.start, 0) / columnSeconds, this.range.end / columnSeconds];
  }

  zoom(start, end) {
    const length = Math.min(Math.max(end - start, this.shortest), runSeconds);
    const from = Math.min(Math.max((start + end - length) / 2, 0), runSeconds - length);
    this.range = {start: from, end: from + length};
    this.drawSoon();
  }

  add(series) {
    const plot = new Plot(this, series);
    this.plots.set(series, plot);
    byId("plots").append(plot.track);
    return (plot.view = Bokeh.Plotting.show(plot.figure, plot.holder));
  }

  toggle(series) {
    const plot = this.plots.get(series);
    if (plot) {
      this.plots.delete(series);
      plot.track.remove();
      plot.view.then((view) => view.remove());
    } else if (series.planes) {
      this.add(series);
    }
    this.plotsChanged(plot ? null : series);
  }

  reveal(series) {
    if (!this.plots.has(series)) this.toggle(series);
    this.plots.get(series)?.view.then(() => this.plots.get(series).track.scrollIntoView({block: "nearest", behavior: "smooth"}));
  }

  plotsChanged(added = null) {
    this.heat.name();
    this.dispatchEvent(new CustomEvent("plots", {detail: added}));
  }

  drawSoon() {
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => {
      this.drawLanes();
      for (const picture of [this.heat, ...this.plots.values()]) {
        picture.figure.x_range.setv(this.range);
        picture.draw();
      }
    });
  }

  drawLanes() {
    const [from, to] = this.columns(), edges = data.phase_edges, width = this.frameWidth();
    const seconds = (column) => Math.min(column * columnSeconds, runSeconds);
    const step = Math.max(columnSeconds, (this.range.end - this.range.start) / 100);
    byId("window").textContent = `${instant(this.range.start, step)} to ${instant(this.range.end, step)}`;
    byId("phase-track").hidden = edges.length < 3;
    byId("phases").replaceChildren(...edges.slice(1).map((end, phase) => {
      const [left, right] = [edges[phase], end].map((column) => Math.min(Math.max((column - from) / (to - from), 0), 1));
      const length = duration(seconds(end) - seconds(edges[phase]));
      const button = element("button", {
        hidden: left === right, title: `Zoom to phase ${phase + 1}, ${length}`, onclick: () => this.zoom(seconds(edges[phase]), seconds(end)),
      }, String(phase + 1), (right - left) * width > 80 ? element("span", {className: "dim"}, ` · ${length}`) : null);
      Object.assign(button.style, {left: `${left * 100}%`, width: `${(right - left) * 100}%`});
      return button;
    }));
    byId("lanes").replaceChildren(...data.regions.filter((region) => region.lane).map((region) => {
      const canvas = element("canvas", {width, height: 1}), pen = canvas.getContext("2d");
      pen.fillStyle = style("good");
      highestPerPixel(unpack(region.lane), from, to, width).forEach((share, x) => {
        pen.globalAlpha = share > 0 ? 0.2 + 0.8 * Math.min(share, 1) : 0;
        pen.fillRect(x, 0, 1, 1);
      });
      const name = element("div", {className: "gutter caption name"}, String(region.name));
      return element("div", {className: "track"}, name, element("div", {className: "frame"}, canvas));
    }));
  }

  listen() {
    const tracks = byId("tracks"), heat = byId("heat-figure");
    const move = (before, after) => () => {
      const {start, end} = this.range;
      this.zoom(start + (end - start) * before, end + (end - start) * after);
    };
    byId("earlier").onclick = move(-0.5, -0.5);
    byId("later").onclick = move(0.5, 0.5);
    byId("wider").onclick = move(-0.5, 0.5);
    byId("closer").onclick = move(0.25, -0.25);
    byId("reset").onclick = () => this.zoom(0, runSeconds);
    tracks.ondblclick = (event) => event.target.closest(".figure") && this.zoom(0, runSeconds);
    tracks.onmousemove = tracks.onmouseleave = (event) => this.point(event);
    heat.addEventListener("pointerdown", (event) => (this.pressedAt = event.clientX), {capture: true});
    heat.onclick = (event) => {
      const series = this.heat.rowAt(event);  // the second click of a double-click undoes the first
      if (series && Math.abs(event.clientX - this.pressedAt) < CLICK_PIXELS) this.toggle(series);
    };
  }

  point(event) {
    const frame = this.heat.canvas.getBoundingClientRect(), [from, to] = this.columns();
    const share = (event.clientX - frame.left) / frame.width, at = Math.floor(from + share * (to - from));
    const column = event.type === "mousemove" && share >= 0 && share < 1 && at < columnCount ? at : null;
    byId("cursor").hidden = column === null;
    byId("cursor").style.left = `${event.clientX - byId("tracks").getBoundingClientRect().left}px`;
    for (const plot of this.plots.values()) plot.point(column);
    const series = this.heat.rowAt(event), time = instant(at * columnSeconds, columnSeconds);
    const value = series?.planes && column !== null ? readout(series, column) : series?.note;
    showTip(event, column === null ? null : series ? `${series.label}\nat ${time}: ${value}` : time);
  }
}
