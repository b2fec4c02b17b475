// What the right pane says of a fused op or a node.

const MOST_NEIGHBOURS = 6;
const fates = new Map([
  ...vertices.filter((vertex) => vertex.isEnd).map(({ name, kind }) => [name, { kind, words: kind, fate: `An ${kind} of the model.` }]),
  ...Object.entries(report.other_nodes ?? {}).flatMap(([fate, names]) => names.map((name) => [name, { kind: "other", words: "", fate }])),
  ...report.fallbacks.map((node) => [node.node, { kind: "fallback", words: node.op_type, fate: `ONNX Runtime runs it: ${node.reason}` }]),
]);
let wrapsSource = false;

function sourceOf(kernel) {
  if (!Object.hasOwn(data.kernels, kernel)) return html("p", { class: "note" }, `The source of ${kernel} needs the model beside its report.`);
  const source = data.kernels[kernel].map((place) => data.paragraphs[place]).join("\n\n");
  const start = source.lastIndexOf(data.language === "C" ? "#define KERNEL_ARGS" : 'extern "C"');
  const code = html("pre", { tabindex: 0 }, source.slice(start));
  const wrap = html("input", { type: "checkbox", change: () => byId("details").classList.toggle("wraps", (wrapsSource = wrap.checked)) });
  wrap.checked = wrapsSource;
  return [
    html("h3", {}, `${data.language} source`, html("span", { class: "tools" }, html("label", {}, wrap, " Wrap"), copyButton(source, code))),
    code, disclosure("The headers before it", () => html("pre", { tabindex: 0 }, source.slice(0, start))),
  ];
}

function figuresOf(op) {
  const rank = view.layers.findIndex((layer) => layer.ops.includes(op.place)), layer = view.layers[rank];
  const place = layer.ops.indexOf(op.place), before = op.bytes_before ? `${quantity(op.bytes_before, "B")} \u2192 ` : "";
  const neighbour = (step, text) => place + step in layer.ops && [" ", link({ op: ops[layer.ops[place + step]] }, text)];
  const together = layer.ops.length > 1 ? `, with its equal layers ${layer.time}` : "";
  return [
    ["Time", `${view.ops[op.place][0]}, ${view.basis}`],
    ["Rank", `${rank + 1} of ${view.layers.length}${together}, ${layer.percent} of the run`],
    ["Roofline", layer.roofline],
    ["Layer", layer.ops.length > 1 && [`${place + 1} of ${layer.ops.length}`, neighbour(-1, "previous"), neighbour(1, "next")]],
    ["Id", html("code", {}, op.id)],
    ["Schedule", op.schedule],
    ["Launches", String(op.kernels.length)],
    ["Traffic", before + quantity(op.bytes, "B")],
    ["Arithmetic", op.flops && quantity(op.flops, "FLOP")],
  ];
}

function neighbours(others = []) {
  const line = (vertex) => html("div", {}, vertex.op ? opLink(vertex.op) : [chip(vertex.kind, ""), nodeLink(vertex.name)]);
  return others.length && firstOf(others, MOST_NEIGHBOURS, (some) => some.map(line));
}

function show({ op, node }) {
  const vertex = vertexOf({ op, node }), own = new Set([node, ...(op?.nodes ?? []).map(({ name }) => name)]);
  const concern = (misses) => misses.filter((miss) => miss.nodes.some((name) => own.has(name)));
  const missOf = (miss) => html("div", { class: "miss" },
    `${miss.subject}: ${miss.reason}. In all ${whole(miss.nodes.length)}, ${miss.time} (${miss.percent}).`, cureOf(miss));
  const [left, refused] = [concern(view.left), concern(view.refused)];
  const nameOf = ({ name }) => html(name === node ? "mark" : "span", { class: "name" }, name);
  fill("details",
    heading(op?.title ?? node, chip(op?.kind ?? vertex?.kind ?? fates.get(node)?.kind ?? "other")),
    !op && html("p", {}, fates.get(node)?.fate ?? (refused.length ? "" : "This report has nothing of that name.")),
    left.map(missOf),
    definitions([...(op ? figuresOf(op) : []), ["Reads", neighbours(vertex?.sources)], ["Read by", neighbours(vertex?.readers)]]),
    op && [html("h3", {}, "Source nodes"), definitions(op.nodes.map((source) => [source.op_type, nameOf(source)]))],
    refused.length && [html("h3", {}, "Not fused further"), refused.map(missOf)],
    [...new Set(op?.kernels)].map(sourceOf));
  const pane = byId("details"), mark = pane.querySelector("mark");
  pane.scrollTop = 0;
  if (mark) pane.scrollTop = mark.getBoundingClientRect().bottom - pane.getBoundingClientRect().bottom + 40;
  markInGraph(vertex);
}
