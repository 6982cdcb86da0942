// Draws state.json. Names and messages come from other hosts, so all goes in as text.

const POLL_MS = 400;
const GRAPH_RADIUS = 225;
const MAX_LABELLED = 60;
const MAX_LABEL_CHARS = 13;
const MAX_DOTTED = 25;
const PLOT = { left: 58, right: 540, top: 10, bottom: 118 };

const byId = (id) => document.getElementById(id);
const whole = (number) => Math.round(number).toLocaleString("en");
const short = (number) => String(Number(number.toPrecision(3)));
const percent = (share) => `${short(100 * share)}%`;

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, count)) / 3));
  return `${short(count / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const html = (tag, ...children) => filled(document.createElement(tag), {}, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(byId("graph").namespaceURI, tag), attributes, children);

// Leaves an unchanged drawing alone, or its tooltips would never stay.
function draw(id, children) {
  const fresh = filled(byId(id).cloneNode(), {}, children);
  if (!fresh.isEqualNode(byId(id))) byId(id).replaceWith(fresh);
}

function drawGraph({ graph, status, holder, trail, visits }) {
  const places = new Map(graph.peers.map((p) => [p.name, [GRAPH_RADIUS * p.x, -GRAPH_RADIUS * p.y]]));
  const up = new Set(status?.up);
  const down = new Set(status?.down);
  const troubles = new Map(Object.entries(status?.troubles ?? {}));
  const counts = new Map(Object.entries(visits));
  const radius = Math.max(1.5, Math.min(11, 450 / places.size));
  const line = (from, to, attributes) => {
    const [[x1, y1], [x2, y2]] = [places.get(from), places.get(to)];
    return svg("line", { x1, y1, x2, y2, ...attributes });
  };

  draw("edges", graph.edges.map(([a, b]) => line(a, b, { class: down.has(a) || down.has(b) ? "down" : "" })));
  const hops = trail.filter((name) => places.has(name));
  draw("trail", hops.slice(1).map((to, i) => line(hops[i], to, { opacity: (i + 1) / hops.length })));
  draw("peers", [...places].map(([name, [x, y]]) => {
    const kind = down.has(name) ? "down" : troubles.has(name) ? "troubled" : up.has(name) ? "up" : "unknown";
    const peer = svg("g", { class: kind, "data-name": name },
      svg("title", {}, `${name}: ${kind}, ${whole(counts.get(name) ?? 0)} visits`),
      svg("circle", { cx: x, cy: y, r: radius }));
    if (places.size <= MAX_LABELLED) {
      const angle = Math.atan2(y, x);
      const [dx, dy] = [Math.cos(angle), Math.sin(angle)];
      const anchor = Math.abs(dx) < 0.2 ? "middle" : dx > 0 ? "start" : "end";
      const label = name.length > MAX_LABEL_CHARS ? `${name.slice(0, 4)}…${name.slice(5 - MAX_LABEL_CHARS)}` : name;
      peer.append(svg("text", { x: x + dx * (radius + 9), y: y + dy * (radius + 14), "text-anchor": anchor }, label));
    }
    return peer;
  }));

  const model = byId("model");
  const place = places.get(holder);
  model.dataset.at = place ? holder : "";
  model.setAttribute("r", place ? radius + 4 : 0);
  if (place) model.style.transform = `translate(${place[0]}px, ${place[1]}px)`;
  draw("troubles", [...troubles].map(([name, text]) => html("li", `${name}: ${text}`)));
}

// Round values that enclose the range.
function ticks(low, high) {
  const rough = (high - low || Math.abs(high) || 1) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough * 0.999);
  const first = Math.floor(low / step);
  const count = Math.max(1, Math.ceil(high / step) - first) + 1;
  return Array.from({ length: count }, (_, i) => (first + i) * step);
}

function drawCurve(id, points, lastUpdate, format, fromZero) {
  if (!points.length) {
    return draw(id, [svg("text", { x: 300, y: 70, "text-anchor": "middle" }, "No figures yet")]);
  }
  const values = points.map(([, value]) => value);
  const levels = ticks(Math.min(...values, fromZero ? 0 : Infinity), Math.max(...values));
  const x = (updates) => PLOT.left + ((PLOT.right - PLOT.left) * updates) / lastUpdate;
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const dotted = points.length <= MAX_DOTTED ? points : points.slice(-1);
  draw(id, [
    ...levels.flatMap((level) => [
      svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y(level), y2: y(level) }),
      svg("text", { x: PLOT.left - 6, y: y(level) + 4, "text-anchor": "end" }, format(level)),
    ]),
    ...ticks(0, lastUpdate).filter((at) => at <= lastUpdate && Number.isInteger(at)).map((at) =>
      svg("text", { x: x(at), y: PLOT.bottom + 17, "text-anchor": "middle" }, at ? whole(at) : "0 updates")),
    svg("polyline", { class: "curve", points: points.map(([at, value]) => `${x(at)},${y(value)}`).join(" ") }),
    ...dotted.map(([at, value]) => svg("circle", { class: "point", cx: x(at), cy: y(value), r: 2.6 },
      svg("title", {}, `${format(value)} at ${whole(at)} updates`))),
  ]);
}

function showHeadline(state, notice) {
  byId("state").textContent = byId("state").className = state;
  byId("notice").textContent = notice ? notice[0].toUpperCase() + notice.slice(1) : "";
  byId("notice").hidden = !notice;
  document.body.classList.toggle("stale", state === "silent");
  document.title = `${state} · rwpeer`;
}

function show(state) {
  const { status, curves, updates, total_updates: total } = state;
  showHeadline(state.silence ? "silent" : (status?.state ?? "loading"), state.silence || status?.reason);
  byId("run").textContent = `Run ${state.run} · ${state.task} · ${state.algorithm}`;
  byId("updates").textContent = `${whole(updates)} of ${whole(total)} updates`;
  byId("progress").value = updates / total;
  const tested = `Test ${state.tested}`;
  const format = state.tested === "accuracy" ? percent : short;
  const figures = {
    Up: `${status?.up.length ?? 0} of ${state.graph.peers.length}`,
    Hops: whole(state.hops),
    Sent: bytes(state.bytes_sent),
    Reroutes: whole(status?.reroutes ?? 0),
    Takeovers: whole(status?.takeovers ?? 0),
    [tested]: curves.test.length ? format(curves.test.at(-1)[1]) : "–",
  };
  draw("figures", Object.entries(figures).map(([name, text]) => html("div", html("dt", name), html("dd", text))));
  drawGraph(state);
  // A run that is meant to be stopped by hand would leave its curves in a corner.
  const lastUpdate = Math.min(total, Math.max(100, 2 * updates));
  byId("tested").textContent = tested;
  drawCurve("loss", curves.loss, lastUpdate, short, true);
  drawCurve("test", curves.test, lastUpdate, format, false);
  drawCurve("sent", curves.sent, lastUpdate, bytes, true);
}

for (;;) {
  const state = await fetch("state.json").then((answer) => answer.json()).catch(() => null);
  if (state) show(state);
  else showHeadline("silent", "The dashboard's own process does not answer.");
  await new Promise((resume) => setTimeout(resume, POLL_MS));
}
