// The data, and what every part of the page needs. Users' text enters the page only as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const columnSeconds = data.width_ns / 1e9;
const columnCount = data.phase_edges.at(-1);
const runSeconds = Math.max(data.health.duration_ns / 1e9, (columnCount - 0.99) * columnSeconds, 1e-9);
const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null));
  return node;
}

const nameElement = (text) => element("div", {className: "name", title: text}, text);

// Arrays

let halves;
const HALF_VALUES = Float64Array.from({length: 1 << 16}, (_, bits) => {
  const exponent = (bits >> 10) & 31, fraction = bits & 1023;
  const size = exponent === 31 ? (fraction ? NaN : Infinity)
    : exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24;
  return bits >> 15 ? -size : size;
});

async function readNumbers() {
  const text = atob(byId("numbers").textContent), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  halves = new Uint16Array(await new Response(stream).arrayBuffer());
}

function unpack(place) {
  if (!place.unpacked) {
    const [offset, length, exponent] = place, scale = 2 ** exponent;
    place.unpacked = new Float32Array(length);
    for (let at = 0; at < length; at++) place.unpacked[at] = HALF_VALUES[halves[offset + at]] * scale;
  }
  return place.unpacked;
}

// A plane that was left out equals the value.
const planeOf = (planes, name) => unpack(planes[name] ?? planes.value);
const coverageAt = (planes, at) => (planes.coverage ? unpack(planes.coverage)[at] : 1);

function extent(values) {
  let least = 0, most = 0;
  for (let at = 0; at < values.length; at++) {
    if (values[at] < least && values[at] > -Infinity) least = values[at];
    if (values[at] > most && values[at] < Infinity) most = values[at];
  }
  return [least, most];
}

// The highest value under each pixel, so that no spike falls between two. `from` and `to` are in columns.
function highestPerPixel(values, from, to, pixels) {
  const highest = new Float32Array(pixels), step = (to - from) / pixels;
  for (let x = 0; x < pixels; x++) {
    const first = Math.floor(from + x * step), end = Math.min(Math.floor(from + (x + 1) * step), values.length);
    let most = values[first];
    for (let at = first + 1; at < end; at++) if (values[at] > most || most !== most) most = values[at];
    highest[x] = most;
  }
  return highest;
}

// Text

const isKnown = (value) => value !== null && !Number.isNaN(value);
const FULL = new Intl.NumberFormat("en-US", {maximumFractionDigits: 0});
const rounded = (value, digits = 3) => String(Number(value.toPrecision(digits)));
const percent = (share) => `${rounded(share * 100)}%`;
const plural = (count, noun) => `${FULL.format(count)} ${noun}${count === 1 ? "" : "s"}`;

function brief(value) {
  if (!isKnown(value)) return "–";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "-∞";
  const power = Math.min(Math.floor(Math.log10(Math.abs(value) / 0.9995) / 3), 6);
  return power > 0 ? rounded(value / 1000 ** power) + "kMGTPE"[power - 1] : rounded(value);
}

function full(value) {
  return !isKnown(value) ? "–" : Math.abs(value) >= 1000 ? FULL.format(value) : rounded(value, 4);
}

function duration(seconds, digits = 3) {
  const [size, unit] = [[1, "s"], [1e-3, "ms"], [1e-6, "µs"]].find(([size]) => Math.abs(seconds) >= size * 0.9995) ?? [1e-9, "ns"];
  return seconds ? `${rounded(seconds / size, seconds >= 1000 ? Math.max(digits, 5) : digits)} ${unit}` : "0";
}

// A time on the axis, with as many decimals as tell it from one that is `step` later.
function instant(seconds, step) {
  const [scale, unit] = runSeconds < 1 ? [1000, "ms"] : [1, "s"];
  return `${(seconds * scale).toFixed(Math.min(Math.max(Math.ceil(-Math.log10(step * scale) - 1e-6), 0), 9))} ${unit}`;
}

const SECONDS_IN = new Map([["ns", 1e-9], ["msec", 1e-3]]);
const isTime = (series) => SECONDS_IN.has(series.unit);
const withUnit = (number, unit) => (unit === "" || unit.startsWith("/") ? number + unit : `${number} ${unit}`);
const numberText = (series, value) => (isTime(series) && Number.isFinite(value) ? duration(value * SECONDS_IN.get(series.unit)) : brief(value));
const unitOf = (series) => (isTime(series) ? "" : series.unit);
const amountText = (series, value) => (isKnown(value) ? withUnit(numberText(series, value), unitOf(series)) : "–");
const rateText = (series, rate) => amountText(series, rate) + (series.is_count && isKnown(rate) ? "/s" : "");
const rateOf = (total) => (total.is_count && isKnown(total.value) && total.duration_ns > 1 ? total.value / total.duration_ns * 1e9 : null);

function intervalText(series, {value, low, high}) {
  [low, high] = [low ?? -Infinity, high ?? Infinity];
  if (!isKnown(value) || low === high) return "";
  if (!value || high - low > Math.abs(value)) return `${numberText(series, low)} to ${numberText(series, high)}`;
  const share = (part) => `${rounded(part / Math.abs(value) * 100, 2)}%`;
  return `−${share(value - low)} +${share(high - value)}`;
}

function cellAt(planes, at) {
  const [value, low, high] = ["value", "low", "high"].map((name) => planeOf(planes, name)[at]);
  return {value, low, high, coverage: coverageAt(planes, at)};
}

function trustText(series, cell) {
  const interval = intervalText(series, cell);
  return cell.coverage < 1 && isKnown(cell.value) ? `${percent(cell.coverage)} observed${interval && `, ${interval}`}` : "";
}

function readout(series, column) {
  const cell = cellAt(series.planes, column), most = planeOf(series.planes, "most")[column];
  if (!isKnown(cell.value)) return "no data";
  const peak = most > cell.value ? `, peak ${rateText(series, most)}` : "";
  return `${rateText(series, cell.value)}${peak}\n${trustText(series, cell)}`.trim();
}

function matcher(query) {
  const words = query.toLowerCase().split(/\s+/);
  return (series) => words.every((word) => series.label.toLowerCase().includes(word));
}

function showTip(event, text) {
  const tip = Object.assign(byId("tip"), {textContent: text ?? "", hidden: !text});
  tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
}

// Pictures

const rgbOf = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
const RAMP = ((stops) => Array.from({length: 256}, (_, level) => {
  const at = level / 255 * (stops.length - 1), below = Math.min(Math.floor(at), stops.length - 2);
  return stops[below].map((channel, index) => Math.round(channel + (stops[below + 1][index] - channel) * (at - below)));
}))(style("ramp").split(" ").map(rgbOf));
const LINE_COLOUR = style("line");

// Bars from zero. `emphasis` is a range of columns outside which they are faint.
function sparkline(values, {width = 180, height = 16, range = extent(values), colour = LINE_COLOUR, emphasis} = {}) {
  const canvas = element("canvas", {width: width * 2, height: height * 2}), pen = canvas.getContext("2d");
  const [least, most] = range, scale = (canvas.height - 2) / (most - least || 1);
  pen.fillStyle = colour;
  highestPerPixel(values, 0, values.length, width).forEach((value, x) => {
    const column = (x + 0.5) / width * values.length, size = 2 + (value - least) * scale;
    pen.globalAlpha = !emphasis || (column >= emphasis[0] && column < emphasis[1]) ? 0.85 : 0.25;
    pen.fillRect(x * 2, canvas.height - size, 2, size);
  });
  return canvas;
}

// The means of at most `count` stretches: a series' shape without its jitter.
function smoothed(values, count) {
  const size = Math.min(count, values.length), sums = new Float32Array(size), known = new Float32Array(size);
  for (let at = 0; at < values.length; at++) {
    const stretch = Math.floor(at * size / values.length);
    if (values[at] === values[at]) {
      sums[stretch] += values[at];
      known[stretch]++;
    }
  }
  return sums.map((sum, stretch) => sum / known[stretch]);
}

for (const series of data.series) {
  const keys = data.keys.map((name, at) => (series.key[at] === null ? "" : ` · ${name} ${series.key[at]}`));
  series.label = series.name + keys.join("");
  series.isSilent = !series.planes || !series.phases.some((mean) => mean);
}
