// Drawing the graph and its overview, zooming, and moving through it by keyboard.

const ZOOM = { step: 1.25, least: 0.02, most: 3, readable: 0.85 };
let drawing = { boxes: new Map(), edges: [] }, scale, chosenVertex;

const tail = (text, most) => (text.length > most ? `\u2026${text.slice(1 - most)}` : text);
const head = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}\u2026` : text);

// Without moving the page, which stays on the graph.
function chooseInGraph(vertex, keepsHistory = true) {
  if (!vertex) return;
  const address = addressOf(targetOf(vertex));
  history[keepsHistory && address !== location.hash ? "pushState" : "replaceState"](null, "", address);
  show(targetOf(vertex));
}

function boxOf(vertex, { x, y }) {
  const { op } = vertex, name = op?.title ?? vertex.name, time = op ? view.ops[op.place][0] : "";
  const frame = (shift) => svg("rect", { x: shift, y: shift, ...BOX, rx: vertex.isEnd ? 18 : 5 });
  const attributes = {
    id: `step-${vertex.place}`, class: "vertex", "data-kind": vertex.kind, role: "option", "aria-label": `${name}, ${vertex.kind} ${time}`,
    transform: `translate(${x - BOX.width / 2} ${y - BOX.height / 2})`, click: () => chooseInGraph(vertex),
  };
  const right = { x: BOX.width - 8, "text-anchor": "end" }, count = isFolded(vertex) ? `\u00d7${vertex.run.layers.length}` : "";
  return svg("g", attributes,
    svg("title", {}, op ? `${name}: ${op.opList}` : name), count && frame(4), frame(0),
    svg("text", { class: "title", x: 10, y: 16 }, tail(name, count ? 19 : 23)), svg("text", { ...right, y: 16 }, count),
    svg("text", { class: "faint", x: 10, y: 31 }, head(op?.opList ?? vertex.kind, 15)), svg("text", { ...right, y: 31 }, time));
}

function drawGraph(chosen) {
  const drawn = drawnAround(chosen), key = [view.name, byId("fold").checked, ...drawn.boxes.map((vertex) => vertex.place)].join();
  if (key === drawing.key || !drawn.boxes.length) return;
  const layout = laidOut(drawn), { width, height } = layout.graph();
  const boxes = new Map(drawn.boxes.map((vertex) => [vertex, boxOf(vertex, layout.node(String(vertex.place)))]));
  const edges = drawn.edges.map((ends) => {
    const { points } = layout.edge(...ends.map((vertex) => String(vertex.place)));
    return { ends, line: svg("polyline", { class: "edge", points: points.map(({ x, y }) => `${x},${y}`).join(" ") }) };
  });
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}` }, edges.map(({ line }) => line), [...boxes.values()]);
  drawing = { key, boxes, edges, picture, width, height };
  const part = `Steps ${whole(drawn.first + 1)} to ${whole(drawn.first + drawn.count)} of ${whole(drawn.total)}. The strip above leads to the others.`;
  fill("legend", [...new Set(vertices.map((vertex) => vertex.kind))].sort().map((kind) => chip(kind)),
    drawn.count < drawn.total && html("span", { class: "faint" }, part));
  fill("graph", picture);
  zoomTo(scale ?? Math.max(Math.min(byId("graph").clientWidth / width, 1), ZOOM.readable));
}

function zoomTo(wanted) {
  const frame = byId("graph"), ratio = (wanted = Math.min(Math.max(wanted, ZOOM.least), ZOOM.most)) / (scale ?? wanted);
  const [x, y] = [frame.scrollLeft + frame.clientWidth / 2, frame.scrollTop + frame.clientHeight / 2];
  scale = wanted;
  filled(drawing.picture, { width: drawing.width * scale, height: drawing.height * scale }, []);
  frame.scrollTo(x * ratio - frame.clientWidth / 2, y * ratio - frame.clientHeight / 2);
}

function markInGraph(vertex) {
  drawGraph(chosenVertex = vertex);
  for (const [other, box] of drawing.boxes) box.setAttribute("aria-selected", other === vertex);
  for (const { ends, line } of drawing.edges) line.classList.toggle("chosen", ends.includes(vertex));
  for (const other of steps) other.strip?.classList.toggle("chosen", other === vertex);
  const box = drawing.boxes.get(vertex), frame = byId("graph");
  frame.setAttribute("aria-activedescendant", box?.id ?? "");
  if (!box) return;
  const [inner, outer] = [box, frame].map((element) => element.getBoundingClientRect());
  if (inner.top < outer.top || inner.bottom > outer.bottom) frame.scrollTop += inner.top - outer.top - outer.height / 2;
  if (inner.left < outer.left || inner.right > outer.right) frame.scrollLeft += inner.left - outer.left - (outer.width - inner.width) / 2;
}

function drawOverview() {
  const left = new Map(view.left.flatMap((miss) => miss.nodes.map((node) => [node, miss.share / miss.nodes.length])));
  let x = 0;
  for (const vertex of steps) {
    // Even a step that takes no time can be chosen.
    const width = 1000 * (vertex.op ? view.ops[vertex.op.place][1] : left.get(vertex.name) ?? 0) + 100 / steps.length;
    vertex.strip = svg("rect", { "data-kind": vertex.kind, x, width, height: 1, click: () => chooseInGraph(vertex) },
      svg("title", {}, vertex.op?.title ?? vertex.name));
    x += width;
  }
  fill("overview", x && svg("svg", { viewBox: `0 0 ${x} 1`, preserveAspectRatio: "none", "aria-hidden": true }, steps.map((vertex) => vertex.strip)));
}

function startGraph() {
  if (!vertices.length) {
    byId("explorer").querySelector(".tools").hidden = true;
    return fill("graph", html("p", { class: "note" }, "This report has no graph. Search finds every node."));
  }
  const frame = byId("graph"), zoomBy = (ratio) => () => drawing.picture && zoomTo(scale * ratio);
  const fit = () => drawing.picture && zoomTo(Math.min(frame.clientWidth / drawing.width, frame.clientHeight / drawing.height));
  const choose = (find) => () => chooseInGraph(find(unfoldedSteps(), chosenVertex), false);
  const inLayer = (step) => choose((_, at) => at?.run?.layers[at.layer + step]?.[at.slot]);
  const keys = new Map(Object.entries({
    ArrowDown: choose((all, at) => all[all.indexOf(at) + 1]), ArrowUp: choose((all, at) => all[all.indexOf(at) - 1]),
    Home: choose((all) => all[0]), End: choose((all) => all.at(-1)), ArrowRight: inLayer(1), ArrowLeft: inLayer(-1),
    "+": zoomBy(ZOOM.step), "=": zoomBy(ZOOM.step), "-": zoomBy(1 / ZOOM.step), 0: fit, Enter: () => byId("details").focus(),
  }));
  frame.addEventListener("keydown", (event) => {
    if (!keys.has(event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    keys.get(event.key)();
  });
  // A pinch on a touchpad arrives as a wheel with Ctrl.
  frame.addEventListener("wheel", (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    zoomBy(ZOOM.step ** Math.max(Math.min(-event.deltaY / 40, 1), -1))();
  }, { passive: false });
  byId("zoom-in").addEventListener("click", zoomBy(ZOOM.step));
  byId("zoom-out").addEventListener("click", zoomBy(1 / ZOOM.step));
  byId("zoom-fit").addEventListener("click", fit);
  byId("fold").addEventListener("change", () => markInGraph(chosenVertex));
  byId("folding").hidden = !runs.length;
}
