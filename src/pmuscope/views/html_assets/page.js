// The top of the page, and putting it all together.

const PLOTS_AT_FIRST = 4, CARD_POINTS = 90;

function drawHeader() {
  const {about, health} = data, title = String(about.target ?? about.source ?? "report");
  Object.assign(byId("title"), {textContent: title.length > 120 ? `${title.slice(0, 120)}…` : title, title});
  const began = new Date(data.wall_start_ms ?? NaN).toJSON()?.slice(0, 19).replace("T", " ").concat(" UTC");
  const events = new Set(data.series.filter((series) => !series.is_metric).map((series) => series.row)).size;
  byId("facts").textContent = [
    health.duration_ns > 1 && duration(health.duration_ns / 1e9), plural(events, "event"), about.host, began,
  ].filter(Boolean).join(" · ");
  byId("footer").textContent = `Written by pmuscope ${data.version}.${about.kernel ? ` Recorded on Linux ${about.kernel}.` : ""}`;

  const delivered = Math.min(health.slices_delivered / health.slices_due, 1);
  const missing = data.series.filter((series) => series.quality === "missing").length;
  const suspect = data.series.filter((series) => series.quality === "suspect").length;
  const facts = [
    [!health.complete, "bad", () => "incomplete: the source ends early"],
    [data.runs > 1, "", () => `totals are the mean of ${plural(data.runs, "run")}`],
    [health.slice_ns, "", () => `${duration(health.slice_ns / 1e9)} slices`],
    [health.revisit_ns, "", () => `each set seen every ${duration(health.revisit_ns / 1e9)}`],
    [health.slices_due, delivered >= 0.95 ? "good" : delivered >= 0.8 ? "warn" : "bad", () => `${percent(delivered)} delivered`],
    [health.records_lost, "warn", () => `${plural(health.records_lost, "record")} lost`],
    [health.throttles, "warn", () => plural(health.throttles, "throttle")],
    [!health.records_lost && !health.throttles, "good", () => "no records lost, no throttling"],
    [missing, "warn", () => `${FULL.format(missing)} not counted`],
    [suspect, "bad", () => `${FULL.format(suspect)} suspect`],
    [health.cpu_time_ns, "", () => `own CPU time ${duration(health.cpu_time_ns / 1e9)}`],
  ];
  byId("health").append(...facts.filter(([applies]) => applies).map(([, className, text]) => element("li", {className}, text())));
  byId("notes").append(...health.notes.map((note) => element("li", {}, note)));
}

function card(timeline, series, name, lines, emphasis) {
  if (!series?.planes || columnCount < 2) return element("div", {className: "card"}, nameElement(name), ...lines);
  const shape = smoothed(planeOf(series.planes, "value"), CARD_POINTS);
  const picture = sparkline(shape, {height: 28, emphasis: emphasis?.map((column) => column / columnCount * shape.length)});
  return element("button", {className: "card", onclick: () => timeline.reveal(series)}, nameElement(name), ...lines, picture);
}

function drawHeadlines(timeline) {
  byId("headlines").append(...data.headlines.map((total) => {
    const series = data.keys.length ? null : data.series.find((series) => series.row === total.row);
    const aside = intervalText(total, total) || (rateOf(total) === null ? "" : rateText(total, rateOf(total)));
    const number = element("div", {className: "name"}, element("b", {}, numberText(total, total.value)),
      element("small", {}, ` ${[unitOf(total), aside].filter(Boolean).join(" · ")}`));
    return card(timeline, series, total.name, [number]);
  }));
}

function drawChanges(timeline) {
  const edges = data.phase_edges, phases = edges.length - 1;
  byId("changed").hidden = columnCount < 8;
  byId("changed-hint").textContent = phases > 1 ? `the clearest differences between the run's ${phases} phases`
    : "Nothing that lasted: the run is one phase.";
  const inOrder = [...data.changes].sort((a, b) => a.phase - b.phase);
  byId("changes").append(...inOrder.map(({series: index, phase}) => {
    const series = data.series[index], [before, after] = series.phases.slice(phase - 1, phase + 1);
    const time = instant(edges[phase] * columnSeconds, runSeconds / 100);
    const line = element("div", {className: "name"}, element("b", {}, changeText(before, after)), element("small", {}, ` at ${time}`));
    const detail = element("small", {}, `${numberText(series, before)} → ${rateText(series, after)}`);
    return card(timeline, series, series.label, [line, detail], [edges[phase - 1], edges[phase + 1]]);
  }));
}

function changeText(before, after) {
  if (!before || !after) return after ? "▲ starts" : "▼ stops";
  const ratio = after / before, arrow = after > before ? "▲" : "▼";
  if (ratio < 0) return `${arrow} changes sign`;
  const factor = Math.max(ratio, 1 / ratio);
  return `${arrow} ${factor >= 1.95 ? `${full(Number(factor.toPrecision(2)))}×` : `${Math.round(Math.abs(ratio - 1) * 100)}%`}`;
}

function firstPlots() {
  const counted = data.series.filter((series) => !series.isSilent);
  const headlines = data.headlines.flatMap((total) => counted.filter((series) => series.row === total.row));
  const changed = data.changes.map((change) => data.series[change.series]);
  return [...new Set([...changed, ...headlines, ...counted])].slice(0, PLOTS_AT_FIRST);
}

async function drawPage() {
  Bokeh.set_log_level("warn");
  await readNumbers();
  drawHeader();
  const timeline = new Timeline();
  drawHeadlines(timeline);
  drawChanges(timeline);
  new Places(timeline);
  new Table(timeline);
  await timeline.show(firstPlots());
  await new Promise(requestAnimationFrame);
}

drawPage().then(() => (document.body.dataset.state = "drawn"), (error) => {
  document.body.dataset.state = "failed";
  byId("notes").append(element("li", {className: "bad"}, `This page could not be drawn: ${error}`));
  throw error;
});
