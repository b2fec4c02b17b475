// The steps of the main graph, in rows from top to bottom.

const BOX = { width: 168, height: 36, across: 10, down: 16, perRow: 3, margin: 30 };
const MOST_DRAWN = 5000, FAR_ROWS = 9;
const vertices = (report.graph ?? []).map((vertex) => ({ ...vertex, readers: [], edges: [] }));

// Each step lies below all that it reads, and a step that only feeds others lies just above the first.
function arrange() {
  vertices.forEach((vertex, place) => {
    vertex.sources = vertex.reads.filter((source) => source < place).map((source) => vertices[source]);
    vertex.sources.forEach((source) => source.readers.push(vertex));
    vertex.level = largest(vertex.sources.map((source) => source.level + 1), 0);
  });
  const levels = [];
  for (const vertex of [...vertices].reverse()) {
    if (vertex.readers.length) vertex.level = -largest(vertex.readers.map((reader) => 1 - reader.level), -Infinity);
  }
  for (const vertex of vertices) (levels[vertex.level] ??= []).push(vertex);
  const width = BOX.perRow * (BOX.width + BOX.across) + 2 * BOX.margin;
  let rows = 0;
  for (const level of levels.filter(Boolean)) {
    const isEnd = (vertex) => Number(!vertex.sources.length || !vertex.readers.length);
    level.sort((a, b) => isEnd(a) - isEnd(b));
    for (let first = 0; first < level.length; first += BOX.perRow, rows += 1) {
      const row = level.slice(first, first + BOX.perRow);
      // Steps that go on take the middle, so that a chain runs straight down.
      const columns = row.length === 2 && isEnd(row[0]) === isEnd(row[1]) ? [-0.5, 0.5] : [0, 1, -1];
      row.forEach((vertex, place) => {
        vertex.row = rows;
        vertex.x = width / 2 + columns[place] * (BOX.width + BOX.across);
        vertex.y = 4 + rows * (BOX.height + BOX.down);
      });
    }
  }
  return { width, height: rows * (BOX.height + BOX.down) };
}

function edgeBetween(from, to) {
  const rows = to.row - from.row, [top, bottom] = [from.y + BOX.height, to.y];
  let d = `M${from.x} ${top}C${from.x} ${top + 10} ${to.x} ${bottom - 10} ${to.x} ${bottom}`;
  if (rows > 1) {
    // Around the steps in between, on the left, and the further out the longer it is. The longest share one lane.
    const near = Math.max(Math.min(from.x, to.x) - BOX.width / 2 - 4 - 8 * Math.log2(rows), 12);
    const lane = rows > FAR_ROWS ? 4 : near;
    const [start, end] = [from.x - BOX.width / 2, to.x - BOX.width / 2], [a, b] = [top - 10, bottom + 10];
    d = `M${start} ${a}Q${lane} ${a} ${lane} ${a + 24}V${b - 24}Q${lane} ${b} ${end} ${b}`;
  }
  const edge = svg("path", { d, class: rows > FAR_ROWS ? "edge far" : "edge" });
  from.edges.push(edge);
  to.edges.push(edge);
  return edge;
}

function fusedOpOf(vertex) {
  const op = fusedOps.get(vertex.name);
  return op?.kind === vertex.kind ? op : undefined;
}

function boxOf(vertex) {
  const op = fusedOpOf(vertex), isEnd = vertex.kind === "input" || vertex.kind === "output";
  const choose = () => show(vertex.name, vertex);
  const attributes = {
    class: "vertex", "data-kind": vertex.kind, tabindex: 0, role: "button",
    transform: `translate(${vertex.x - BOX.width / 2} ${vertex.y})`,
    click: choose, keydown: (event) => event.key === "Enter" && choose(),
  };
  vertex.box = svg("g", attributes,
    svg("title", {}, op ? `${op.id}: ${op.opList}` : vertex.name),
    svg("rect", { width: BOX.width, height: BOX.height, rx: isEnd ? 16 : 5 }),
    svg("text", { class: "title", x: 11, y: 15 }, shortened(vertex.name, 21)),
    svg("text", { class: "faint", x: 11, y: 29 }, shortened(op ? op.opList : vertex.kind, 24)));
  return vertex.box;
}

function drawGraph() {
  if (!vertices.length || vertices.length > MOST_DRAWN) {
    const why = vertices.length ? `${whole(vertices.length)} steps are too many to draw.` : "This report has no graph.";
    return byId("graph").append(html("p", { class: "note" }, `${why} Search finds every node.`));
  }
  const size = arrange(), edges = vertices.flatMap((to) => to.sources.map((from) => edgeBetween(from, to)));
  edges.sort((a, b) => b.classList.contains("far") - a.classList.contains("far"));
  byId("graph").append(svg("svg", { viewBox: `0 0 ${size.width} ${size.height}` }, edges, vertices.map(boxOf)));
  byId("legend").append(...[...new Set(vertices.map((vertex) => vertex.kind))].sort().map((kind) => chip(kind)));
}

function markInGraph(vertex) {
  for (const element of byId("graph").querySelectorAll(".chosen")) element.classList.remove("chosen");
  if (!vertex?.box) return;
  for (const element of [vertex.box, ...vertex.edges]) element.classList.add("chosen");
  const box = vertex.box.getBoundingClientRect(), frame = byId("graph").getBoundingClientRect();
  if (box.top < frame.top || box.bottom > frame.bottom) byId("graph").scrollTop += box.top - frame.top - frame.height / 2;
}
