// Which steps of the main graph are drawn, and where. Of each run of equal layers, one stands for all.

const BOX = { width: 184, height: 38 };
const MOST_DRAWN = 240;  // at once, which keeps the layout quick for a graph of any size
const FAR = 16;  // steps that an edge may span. Longer ones would hide the rest, and the pane lists them.
const MOST_ENDS = 4;  // inputs and outputs that are drawn for one step

const vertices = (report.graph ?? []).map((vertex, place) => {
  const op = opsById.get(vertex.name), isEnd = vertex.kind === "input" || vertex.kind === "output";
  return { ...vertex, place, isEnd, readers: [], op: op?.kind === vertex.kind ? op : undefined };
});
for (const vertex of vertices) {
  vertex.sources = vertex.reads.filter((source) => source < vertices.length).map((source) => vertices[source]);
  for (const source of vertex.sources) source.readers.push(vertex);
}
const steps = vertices.filter((vertex) => !vertex.isEnd);
const runs = data.repeats.map((places) => ({ shown: 0, layers: places.map((layer) => layer.map((place) => vertices[place])) }));
for (const run of runs) {
  run.layers.forEach((members, layer) => members.forEach((vertex, slot) => Object.assign(vertex, { run, layer, slot })));
}

const vertexOf = ({ op, node }) => vertices.find((vertex) => (op ? vertex.op === op : !vertex.op && vertex.name === node));
const targetOf = (vertex) => (vertex.op ? { op: vertex.op } : { node: vertex.name });
const isFolded = (vertex) => Boolean(vertex.run) && byId("fold").checked;
const standIn = (vertex) => (isFolded(vertex) ? vertex.run.layers[vertex.run.shown][vertex.slot] : vertex);
const unfoldedSteps = () => steps.filter((vertex) => standIn(vertex) === vertex);

// The steps around `chosen`, with their inputs, outputs and edges.
function drawnAround(chosen) {
  const centre = chosen?.isEnd ? [...chosen.readers, ...chosen.sources].find((vertex) => !vertex.isEnd) : chosen;
  if (centre?.run) centre.run.shown = centre.layer;
  const all = unfoldedSteps(), half = MOST_DRAWN / 2;
  // In whole halves, so that the next step seldom needs another layout.
  const first = Math.max(Math.min(Math.round(all.indexOf(centre) / half - 1) * half, all.length - MOST_DRAWN), 0);
  const order = new Map(all.slice(first, first + MOST_DRAWN).map((vertex, place) => [vertex, place]));
  const edges = new Map(), ends = new Set(chosen?.isEnd ? [chosen] : []);
  const connect = (from, to) => edges.set(`${from.place} ${to.place}`, [from, to]);
  for (const to of steps) {
    for (const from of to.sources.filter((source) => !source.isEnd)) {
      const span = order.get(standIn(to)) - order.get(standIn(from));
      const joinsLayers = isFolded(to) && from.run === to.run && from.layer !== to.layer;
      if (span > 0 && span <= FAR && !joinsLayers) connect(standIn(from), standIn(to));
    }
  }
  const firstUse = new Map();
  for (const [vertex, place] of order) {
    const own = [...vertex.sources, ...vertex.readers].filter((other) => other.isEnd);
    for (const end of own.filter((other, number) => number < MOST_ENDS || other === chosen)) {
      if (!firstUse.has(end)) firstUse.set(end, place);
      if (place - firstUse.get(end) <= FAR) end.kind === "input" ? connect(end, vertex) : connect(vertex, end);
      ends.add(end);
    }
  }
  return { boxes: [...order.keys(), ...ends], edges: [...edges.values()], first, count: order.size, total: all.length };
}

function laidOut({ boxes, edges }) {
  const graph = new dagre.graphlib.Graph().setGraph({ nodesep: 12, edgesep: 6, ranksep: 20, marginx: 10, marginy: 10 });
  for (const vertex of boxes) graph.setNode(String(vertex.place), { ...BOX });
  for (const [from, to] of edges) graph.setEdge(String(from.place), String(to.place), { weight: to.place - from.place === 1 ? 4 : 1 });
  dagre.layout(graph);
  return graph;
}
