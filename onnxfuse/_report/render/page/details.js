// What the right pane says of a fused op or a node, and the search that leads there.

const MOST_RESULTS = 100;

// Every name, with the fused op or the fate that it has.
const entries = [
  ...report.fused_ops.flatMap((op) => [
    { name: op.id, words: op.kernels.join(" "), kind: op.kind, owner: op.id },
    ...op.nodes.map((node) => ({ name: node.name, words: node.op_type, kind: op.kind, owner: op.id }))]),
  ...report.fallbacks.map((node) => ({ name: node.node, words: node.op_type, kind: "fallback", fate: `ONNX Runtime runs it: ${node.reason}` })),
  ...Object.entries(report.other_nodes ?? {}).flatMap(([fate, names]) => names.map((name) => ({ name, words: "", kind: "other", fate }))),
  ...vertices.filter(({ kind }) => kind === "input" || kind === "output")
    .map(({ name, kind }) => ({ name, words: kind, kind, fate: `An ${kind} of the model.` })),
];

function sourceOf(kernel) {
  if (!Object.hasOwn(data.kernels, kernel)) return [html("p", { class: "note" }, `The source of ${kernel} needs the model beside its report.`)];
  const source = data.kernels[kernel].map((place) => data.paragraphs[place]).join("\n\n");
  const start = source.lastIndexOf(data.language === "C" ? "#define KERNEL_ARGS" : 'extern "C"'), headers = html("pre");
  const fill = () => (headers.textContent = source.slice(0, start));
  return [html("pre", {}, source.slice(start)), html("details", { toggle: fill }, html("summary", {}, "The headers before it"), headers)];
}

function fusedOpDetails(op) {
  const before = op.bytes_before ? `${quantity(op.bytes_before, "B")} \u2192 ` : "";
  return [
    definitions([
      ["Schedule", op.schedule],
      ["Launches", String(op.kernels.length)],
      ["Traffic", before + quantity(op.bytes, "B")],
      ["Arithmetic", op.flops ? quantity(op.flops, "FLOP") : ""],
    ]),
    html("h3", {}, "Source nodes"),
    definitions(op.nodes.map((node) => [node.op_type, html("code", {}, node.name)])),
  ];
}

function show(name, vertex = vertices.find((one) => one.name === name)) {
  const op = vertex ? fusedOpOf(vertex) : fusedOps.get(name);
  const fates = op ? [] : entries.filter((entry) => entry.name === name && entry.fate);
  const own = new Set([name, ...(op?.nodes ?? []).map((node) => node.name)]);
  const refusals = report.refusals.filter((refusal) => own.has(refusal.node));
  const kernels = [...new Set(op?.kernels)];
  byId("details").replaceChildren(html("div", {},
    html("h2", {}, name, html("small", {}, chip(op?.kind ?? vertex?.kind ?? fates[0]?.kind ?? "other"))),
    op ? fusedOpDetails(op) : fates.map((entry) => html("p", {}, entry.fate)),
    refusals.length ? html("h3", {}, "Not fused further") : null,
    refusals.map((refusal) => html("div", {}, `${refusal.kind} at `, html("code", {}, refusal.node), `: ${refusal.reason}`)),
    kernels.length ? html("h3", {}, `${data.language} source`) : null,
    kernels.flatMap(sourceOf)));
  byId("details").scrollTop = 0;
  markInGraph(vertex);
}

// From a place on the page that may be far from the pane.
function reveal(name) {
  show(entries.find((entry) => entry.name === name)?.owner ?? name);
  byId("details").scrollIntoView({ block: "nearest" });
}

function search() {
  const wanted = byId("search").value.trim().toLowerCase();
  const found = entries.filter((entry) => `${entry.name} ${entry.words}`.toLowerCase().includes(wanted));
  const lit = new Set(found.map((entry) => entry.owner ?? entry.name));
  for (const vertex of vertices) vertex.box?.classList.toggle("dimmed", Boolean(wanted) && !lit.has(vertex.name));
  byId("results").hidden = !wanted;
  byId("results").replaceChildren(
    html("div", { class: "note" }, `${whole(found.length)} found${found.length > MOST_RESULTS ? `, the first ${MOST_RESULTS} listed` : ""}`),
    ...found.slice(0, MOST_RESULTS).map((entry) =>
      html("button", { class: "name", click: () => show(entry.owner ?? entry.name) }, chip(entry.kind, ""), entry.name)));
}
