// Fills the page, and follows its address.

function showAddressed() {
  const costliest = ops[view.layers[0]?.ops[0]], target = addressed() ?? (costliest && { op: costliest });
  target ? show(target) : markInGraph();
}

function follow() {
  if (!addressed()) return location.hash || showAddressed();
  showAddressed();
  byId("details").scrollIntoView({ block: "nearest" });
  byId("details").focus({ preventScroll: true });
}

function drawView() {
  drawCards();
  drawCostliest();
  drawAdvice();
  drawMisses("left", view.left, "Run by ONNX Runtime", view.isMeasured ? "measured" : "estimated, without its arithmetic");
  drawMisses("refused", view.refused, "Not fused", "by the estimated time that it costs");
  if (report.calibration) drawCalibration();
  drawOverview();
  showAddressed();
}

const facts = new Map(data.facts);
document.title = `onnxfuse: ${report.model}`;
fill("model", report.model);
fill("assumptions", `Counted for ${facts.get("Target")}, at ${facts.get("Shapes assumed")}`);
fill("caveats", data.caveats.join(" "));
fill("facts", heading("Summary"), definitions(data.facts));
fill("gpu", data.views.map(({ name }) => html("option", {}, name))).addEventListener("change", () => {
  view = data.views[byId("gpu").selectedIndex];
  drawView();
});
byId("hardware").hidden = data.views.length < 2;
if (data.comparison) drawComparison(data.comparison);
drawTraffic();
startGraph();
startSearch();
drawView();
if (addressed()) follow();
addEventListener("hashchange", follow);
