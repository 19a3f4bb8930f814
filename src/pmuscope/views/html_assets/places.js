// One event's totals as tiles, nested as the machine is, and the table of regions.

const MOST_THREAD_TILES = 96, MOST_REGION_ROWS = 500;

class Places {
  constructor(timeline) {
    this.panels = data.panels.filter((panel) => panel.title !== "Regions");
    this.series = new Map(data.series.map((series) => [series.row, series]));
    const rows = [...this.series.keys()].filter((row) => this.panels.some((panel) => row in panel.rows));
    const select = byId("place-row");
    byId("places").hidden = !rows.length;
    select.append(...rows.map((row) => element("option", {value: row}, this.series.get(row).name)));
    select.oninput = () => this.draw();
    timeline.addEventListener("plots", ({detail: added}) => {
      const wanted = added ?? (this.isDrawn ? null : [...timeline.plots.keys()].find((series) => rows.includes(series.row)));
      if (rows.includes(wanted?.row)) select.value = wanted.row;
      if (rows.length) this.draw();
      drawRegions([...timeline.plots.keys()]);
    });
  }

  draw() {
    const row = Number(byId("place-row").value);
    this.isDrawn = true;
    byId("panels").replaceChildren(...this.panels.flatMap((panel) => {
      // A unit has events of its own, so its panel shows the first of those while another is chosen.
      const own = row in panel.rows ? row : Number(Object.keys(panel.rows)[0]), series = this.series.get(own);
      return [element("h3", {}, own === row ? panel.title : `${panel.title}: ${series.name}`), tiles(panel, series)];
    }));
  }
}

function tiles(panel, series) {
  const planes = panel.rows[series.row], values = planeOf(planes, "value"), range = extent(values);
  let places = [...panel.keys.keys()];
  if (panel.title === "Threads") places = places.sort((a, b) => (values[b] || 0) - (values[a] || 0)).slice(0, MOST_THREAD_TILES);
  if (panel.title === "Units") places = places.filter((at) => isKnown(coverageAt(planes, at)));
  const size = places.length > 32 && panel.title === "CPUs" || places.length > MOST_THREAD_TILES ? "many" : places.length <= 4 ? "few" : "";
  const root = element("div", {className: `tiles ${size}`}), groups = new Map();
  for (const at of places) {
    const key = panel.keys[at], names = key.map((part, level) => (part === null ? "" : `${panel.levels[level]} ${part}`));
    let parent = root;
    for (let level = 0; level < key.length - 1; level++) {
      if (key[level] === null) continue;
      const path = JSON.stringify(key.slice(0, level + 1));
      const name = nameElement(size === "many" && panel.levels[level] === "core" ? "" : names[level]);
      if (!groups.has(path)) groups.set(path, parent.appendChild(element("div", {className: "group"}, name)));
      parent = groups.get(path);
    }
    const name = typeof key.at(-1) === "string" ? key.at(-1) : names.at(-1);
    parent.append(tile(series, planes, at, range, name, names.filter(Boolean).join(", ")));
  }
  if (panel.title === "Threads" && places.length < panel.keys.length) {
    root.append(element("span", {className: "dim"}, `and ${plural(panel.keys.length - places.length, "quieter thread")}`));
  }
  return root;
}

function tile(series, planes, at, [least, most], name, place) {
  const cell = cellAt(planes, at), number = numberText(series, cell.value);
  const node = element("div", {className: "tile"}, element("div", {className: "name"}, name), element("b", {}, number));
  const text = isKnown(cell.value) ? `${amountText(series, cell.value)}\n${trustText(series, cell)}` : "no data";
  node.onmousemove = (event) => showTip(event, `${place}\n${series.name}: ${text}`.trim());
  node.onmouseleave = (event) => showTip(event, null);
  if (!isKnown(cell.value)) {
    node.classList.add("empty");
    return node;
  }
  const share = Math.min(Math.max((cell.value - least) / (most - least || 1), 0), 1);
  const [red, green, blue] = RAMP[Math.round(20 + 180 * share)];
  const ink = 0.3 * red + 0.59 * green + 0.11 * blue > 135 ? "#10131a" : "#ffffff";
  Object.assign(node.style, {background: `rgb(${red} ${green} ${blue})`, color: ink});
  node.append(element("small", {}, ` ${unitOf(series)} ${intervalText(series, cell)}`));
  if (planes.shapes) {
    const shapes = unpack(planes.shapes), length = shapes.length / planes.value[1];
    const shape = shapes.subarray(at * length, (at + 1) * length);
    node.append(sparkline(shape, {width: length, height: 26, range: (shapes.range ??= extent(shapes)), colour: ink}));
  }
  return node;
}

function drawRegions(plotted) {
  const panel = data.panels.find((panel) => panel.title === "Regions");
  byId("regions").hidden = !data.regions.length;
  const columns = [...new Map(plotted.map((series) => [series.row, series])).values()].filter((series) => panel?.rows[series.row]);
  const places = new Map(panel?.keys.map(([name], at) => [name, at]));
  const heading = (text) => element("th", {}, text);
  const head = element("tr", {}, element("th", {className: "text"}, "region"), heading("time"), heading("of the run"),
    ...columns.map((series) => heading(series.name)));
  const rows = data.regions.slice(0, MOST_REGION_ROWS).map((region) => element("tr", {},
    element("td", {className: "text"}, String(region.name)),
    element("td", {}, duration(region.time_ns / 1e9)),
    element("td", {}, percent(region.time_ns / 1e9 / runSeconds)),
    ...columns.map((series) => {
      const cell = places.has(region.name) ? cellAt(panel.rows[series.row], places.get(region.name)) : {value: null};
      return element("td", {}, amountText(series, cell.value), element("small", {}, ` ${intervalText(series, cell)}`));
    })));
  byId("region-table").replaceChildren(element("thead", {}, head), element("tbody", {}, ...rows));
}
