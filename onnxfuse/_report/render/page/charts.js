// The traffic before and after, and the roofline.

const CHART = { width: 580, height: 250 };

function drawTraffic() {
  const rows = [{ kind: "all", before: report.summary.bytes_before, after: report.summary.bytes_after }];
  for (const kind of new Set(report.fused_ops.map((op) => op.kind))) {
    const own = report.fused_ops.filter((op) => op.kind === kind && op.kernels.length && "bytes_before" in op);
    if (own.length) rows.push({ kind, before: sum(own, (op) => op.bytes_before), after: sum(own, (op) => op.bytes) });
  }
  rows.sort((a, b) => (b.kind === "all") - (a.kind === "all") || b.before - a.before);
  const left = 92, most = largest(rows.flatMap((row) => [row.before, row.after]), 1);
  const pitch = Math.min((CHART.height + 16) / rows.length, 54), thickness = pitch * 0.34;
  const bar = (row, side, y) => {
    const width = Math.max((CHART.width - left - 116) * row[side] / most, 1.5);
    const label = quantity(row[side], "B") + (row.kind === "all" ? ` ${side}` : "");
    return [
      svg("rect", { class: side, x: left, y, width, height: thickness, rx: 2 }),
      svg("text", { class: side === "before" ? "faint" : "", x: left + width + 6, y: y + thickness / 2 + 4 }, label),
    ];
  };
  byId("traffic").append(svg("svg", { viewBox: `0 0 ${CHART.width} ${rows.length * pitch}`, role: "img" },
    rows.map((row, place) => svg("g", { "data-kind": row.kind },
      svg("text", { x: left - 10, y: place * pitch + thickness + 6, "text-anchor": "end" }, row.kind === "all" ? "whole model" : row.kind),
      bar(row, "before", place * pitch + 1), bar(row, "after", place * pitch + thickness + 3)))));
}

// The roofline bound: its launches, plus the longer of its traffic and its GEMM arithmetic.
function nanoseconds(op, gpu) {
  const multiplying = op.flops / (gpu.flops[op.arithmetic] ?? gpu.flops.tf32);
  return op.kernels.length * gpu.launch + Math.max(multiplying, op.bytes / gpu.bytes);
}

function drawRoofline() {
  const gpu = data.gpus.find((one) => one.name === byId("gpu").value);
  const points = data.layers.map((layer) => ({ ...layer, op: fusedOps.get(layer.id) }))
    .filter(({ op }) => op.flops && op.bytes)
    .map((point) => ({ ...point, x: point.op.flops / point.op.bytes, y: point.op.flops / nanoseconds(point.op, gpu) }));
  const used = Object.keys(gpu.flops).filter((name) => points.some(({ op }) => op.arithmetic === name));
  const roofs = used.length ? used : ["float"], peak = largest(roofs.map((name) => gpu.flops[name]), 1);
  const decades = (values) => [Math.floor(-largest(values.map((x) => -Math.log10(x)), -Infinity)), Math.ceil(largest(values.map(Math.log10), -Infinity))];
  const across = decades([1, 4 * peak / gpu.bytes, ...points.map(({ x }) => x)]);
  const up = decades([gpu.bytes * 10 ** across[0], 1.5 * peak, ...points.map(({ y }) => y)]);
  const [left, right, top, bottom] = [74, CHART.width - 14, 8, CHART.height - 36];
  const scale = ([low, high], from, to) => (value) => from + (to - from) * (Math.log10(value) - low) / (high - low);
  const x = scale(across, left, right), y = scale(up, bottom, top);
  const ticks = ([low, high]) => Array.from({ length: high - low + 1 }, (_, step) => 10 ** (low + step));
  const text = (attributes, words) => svg("text", { class: "faint", ...attributes }, words);
  byId("roofline").replaceChildren(svg("svg", { viewBox: `0 0 ${CHART.width} ${CHART.height}`, role: "img" },
    ticks(across).flatMap((tick) => [
      svg("path", { class: "grid", d: `M${x(tick)} ${top}V${bottom}` }),
      text({ x: x(tick), y: bottom + 14, "text-anchor": "middle" }, String(Number(tick.toPrecision(1))))]),
    ticks(up).flatMap((tick) => [
      svg("path", { class: "grid", d: `M${left} ${y(tick)}H${right}` }),
      text({ x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, quantity(Math.round(tick * 1e9), "F/s").replace(".0", ""))]),
    text({ x: (left + right) / 2, y: CHART.height - 4, "text-anchor": "middle" }, "FLOP for each byte moved"),
    roofs.flatMap((name) => [
      svg("path", { class: "roof", d: `M${left} ${y(gpu.bytes * 10 ** across[0])}L${x(gpu.flops[name] / gpu.bytes)} ${y(gpu.flops[name])}H${right}` }),
      text({ x: right - 4, y: y(gpu.flops[name]) - 5, "text-anchor": "end" }, `${name} peak`)]),
    points.map(({ op, repeats, share, ...place }) => svg("circle",
      { class: "point", "data-kind": op.kind, cx: x(place.x), cy: y(place.y), r: 4 + 9 * Math.sqrt(share), click: () => reveal(op.id) },
      svg("title", {}, `${repeats} x ${op.id}: ${op.opList}`)))));
  const total = sum(report.fused_ops, (op) => nanoseconds(op, gpu)) / 1000;
  byId("estimate").textContent = `At the ${gpu.name}'s peak rates, with ${gpu.launch / 1000} \u00b5s a launch, ` +
    `one run of each fused op takes about ${whole(Math.round(total))} \u00b5s. Real kernels are slower.`;
}
