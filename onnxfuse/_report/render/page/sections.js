// The sections that answer where the time goes and what to do.

const MOST_BARS = 8, MOST_ROWS = 6;

function card(label, before, after, remark, mood, section) {
  const figures = html("div", {}, before && `${before} \u2192 `, html("b", {}, after));
  const content = [html("div", {}, label), figures, html("div", { class: mood }, remark)];
  return section ? html("a", { class: "card", href: `#${section}` }, content) : html("div", { class: "card" }, content);
}

function drawCards() {
  const count = report.summary.fallback_nodes;
  const left = count ? `${view.leftCost.percent} of the time: ${data.leftOps}` : "all on generated kernels";
  const matters = view.left.some((miss) => miss.cure.is_needed);
  fill("cards",
    card("Time", "", view.time, view.basis, "", "costliest"),
    data.changes.map(({ label, before, after, gain }) => card(label, before, after, gain, gain.endsWith("more") ? "bad" : "good")),
    card("Left to ONNX Runtime", "", whole(count), left, matters ? "bad" : "good", view.left.length && "left"));
}

function drawCostliest() {
  const rows = view.layers.map((layer, place) => {
    const op = ops[layer.ops[0]], count = layer.ops.length > 1 && ` \u00d7${whole(layer.ops.length)}`;
    return { ...layer, rank: place + 1, kind: op.kind, name: [opLink(op), count], remark: layer.roofline };
  });
  rows.push(
    ...view.left.filter((miss) => miss.share).map((miss) =>
      ({ ...miss, kind: "fallback", name: [chip("fallback", ""), nodeLink(miss.nodes[0])], remark: `${miss.subject} in ONNX Runtime` })),
    ...view.others.map((other) => ({ ...other, kind: "other" })));
  rows.sort((a, b) => b.share - a.share);
  const row = ({ rank, kind, name, share, time, percent, efficiency = 0, remark }) => html("li", { "data-kind": kind },
    html("span", { class: "rank" }, rank && String(rank)), html("span", { class: "what" }, name),
    html("span", { class: "figure" }, html("b", {}, time), ` ${percent}`),
    html("span", { class: "track" }, bar(share / (rows[0].share || 1), "pale", bar(efficiency, "solid"))),
    html("span", { class: "note figure" }, remark));
  fill("costliest",
    heading("Where the time goes", view.isMeasured ? "measured" : "an estimate, not a measurement"),
    firstOf(rows, MOST_BARS, (some) => html("ol", { class: "bars" }, some.map(row))),
    html("p", { class: "note" }, "Equal layers are summed. The solid part of a bar is the least time that the roofline allows."));
}

function drawAdvice() {
  const item = (one) => html("li", {}, html("b", { class: "good" }, one.gain), ` ${one.words}`, command(one.command));
  fill("advice",
    heading("What would save most time"),
    view.advice.length ? html("ol", {}, view.advice.map(item)) : html("p", {}, data.noAdvice),
    !view.isMeasured && [html("h3", {}, "To measure these times"), command(data.bench)]);
}

const cureOf = ({ cure }) => [html("div", { class: cure.is_needed ? "" : "faint" }, cure.words), command(cure.command)];

function drawMisses(id, misses, title, remark) {
  const names = (nodes) => nodes.map((node) => html("div", {}, nodeLink(node)));
  const row = (miss) => [`${miss.time} (${miss.percent})`, miss.subject, firstOf(miss.nodes, 1, names), miss.reason, cureOf(miss)];
  const columns = { Cost: "figure", What: "whole", At: "quarter", Why: "", Cure: "quarter" };
  fill(id, heading(title, remark), firstOf(misses, MOST_ROWS, (some) => table(columns, some.map(row)))).hidden = !misses.length;
}

function drawComparison({ name, basis, totals, caveats, rows, unchanged }) {
  const subject = (row) => (opsById.has(row.id) ? opLink(opsById.get(row.id)) : row.id ? nodeLink(row.id) : html("span", { class: "name" }, row.title));
  const row = (one) => [
    subject(one), whole(one.repeats), one.cells[0], one.cells[1],
    html("span", { class: one.after > one.before ? "bad" : "good" }, one.cells[2]), one.changes || "only its time"];
  const columns = { Node: "wide", Count: "figure", Before: "figure", After: "figure", Change: "figure", "What changed": "" };
  fill("comparison",
    heading(`Changes since ${name}`, basis),
    definitions(totals.map(([label, before, after, change]) => [label, `${before} \u2192 ${after}${change && ` (${change})`}`])),
    caveats.map((text) => html("p", { class: "bad" }, text)),
    rows.length && firstOf(rows, 2 * MOST_ROWS, (some) => table(columns, some.map(row))),
    html("p", { class: "note" }, `Unchanged ops: ${whole(unchanged)}.`)).hidden = false;
}

function drawTraffic() {
  const rows = [{ kind: "all", before: report.summary.bytes_before, after: report.summary.bytes_after }];
  // A quantized op's own "before" counts nodes that the original did not have.
  for (const kind of new Set(report.calibration?.error === undefined ? ops.map((op) => op.kind) : [])) {
    const own = ops.filter((op) => op.kind === kind && op.kernels.length && "bytes_before" in op);
    if (own.length) rows.push({ kind, before: sum(own, (op) => op.bytes_before), after: sum(own, (op) => op.bytes) });
  }
  rows.sort((a, b) => (b.kind === "all") - (a.kind === "all") || b.before - a.before);
  const most = largest(rows.flatMap((row) => [row.before, row.after]), 1);
  fill("traffic", heading("Memory traffic", "before and after, counted"), html("ol", { class: "bars" }, rows.map(({ kind, before, after }) =>
    html("li", { "data-kind": kind },
      html("span", { class: "what" }, kind === "all" ? "whole model" : kind),
      html("span", { class: "figure" }, `${quantity(before, "B")} \u2192 `, html("b", {}, quantity(after, "B"))),
      html("span", { class: "track both" }, bar(before / most, "before"), bar(after / most, "solid"))))));
}
