// Fills the page.

function card(label, before, after, remark, mood) {
  const figures = html("div", {}, before && `${before} \u2192 `, html("b", {}, after));
  return html("div", { class: "card" }, html("div", {}, label), figures, html("div", { class: mood }, remark || "\u00a0"));
}

function fillSection(id, columns, rows) {
  byId(id).hidden = !rows.length;
  byId(id).append(table(columns, rows));
}

const link = (name) => html("button", { class: "name", click: () => reveal(name) }, name);
const missRow = (miss) => [miss.nbytes ? quantity(miss.nbytes, "B") : "", whole(miss.repeats), miss.subject, link(miss.node), miss.reason];
const facts = new Map(data.facts), fallbacks = report.summary.fallback_nodes;

document.title = `onnxfuse: ${report.model}`;
byId("model").textContent = report.model;
byId("assumptions").textContent = `Counted for ${facts.get("Target")}, at ${facts.get("Shapes assumed")}`;
byId("cards").append(
  ...data.changes.map(({ label, before, after, gain }) => card(label, before, after, gain, gain.endsWith("more") ? "bad" : "good")),
  card("Nodes left to ONNX Runtime", "", whole(fallbacks), fallbacks ? data.leftOps : "all on generated kernels", fallbacks ? "bad" : "good"));
byId("caveats").textContent = data.caveats.join(" ");
byId("facts").append(definitions(data.facts));
fillSection("layers", { Count: "figure", "First id": "whole", Nodes: "", "Traffic each": "figure", Share: "figure", Schedule: "" },
  data.layers.map(({ id, repeats, share }) => {
    const op = fusedOps.get(id);
    return [whole(repeats), chip(op.kind, link(id)), op.opList, quantity(op.bytes, "B"), `${Math.round(100 * share)}%`, op.schedule];
  }));
fillSection("misses", { Traffic: "figure", Count: "figure", What: "whole", At: "wide", Why: "" }, data.misses.map(missRow));
fillSection("left", { Traffic: "figure", Count: "figure", Op: "whole", At: "wide", Why: "" }, data.left.map(missRow));

if (data.gpus.length) {
  byId("gpu").append(...data.gpus.map(({ name }) => html("option", {}, name)));
  byId("gpu").value = data.gpu;
  byId("gpu").addEventListener("change", drawRoofline);
  drawRoofline();
} else {
  // A processor's peak rates are not known, so the summary takes the roofline's place.
  byId("roofline").closest("section").replaceWith(byId("facts"));
}
byId("search").addEventListener("input", search);
byId("search").addEventListener("keydown", (event) => event.key === "Enter" && byId("results").querySelector("button")?.click());
drawTraffic();
drawGraph();
const first = report.fused_ops.find((op) => op.kind === "attention") ?? report.fused_ops[0];
if (first) show(first.id);
