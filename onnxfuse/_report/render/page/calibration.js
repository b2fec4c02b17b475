// What --precision auto chose, and speed against error for its other choices.

const PLOT = { height: 240, left: 48, right: 14, top: 22, bottom: 38 };

// In the container's own pixels, so that its text keeps its size in any window.
function speedPlot({ frontier, trials, error, speed_up: speedUp }, width) {
  const chosen = error === undefined ? [] : [{ error, speed_up: speedUp }], points = [...frontier, ...trials, ...chosen];
  const errors = points.map((point) => Math.log10(Math.max(point.error, 1e-3)));
  const [low, high] = [Math.floor(-largest(errors.map((x) => -x), 1)), largest(errors, 0) + 0.2];
  const fastest = 1 + 1.1 * (largest(points.map((point) => point.speed_up), 1.05) - 1);
  const [right, bottom] = [width - PLOT.right, PLOT.height - PLOT.bottom];
  const x = (share) => PLOT.left + (right - PLOT.left) * (Math.log10(Math.max(share, 1e-3)) - low) / (high - low);
  const y = (speed) => bottom - (bottom - PLOT.top) * (speed - 1) / (fastest - 1);
  const text = (at, anchor, words) => svg("text", { class: "faint", x: at[0], y: at[1], "text-anchor": anchor }, words);
  const dot = (name, r) => (point) => svg("circle", { class: name, cx: x(point.error), cy: y(point.speed_up), r },
    svg("title", {}, `${point.speed_up} times as fast, at ${point.error} times the tolerance`));
  const decades = Array.from({ length: Math.floor(high) - low + 1 }, (_, step) => 10 ** (low + step));
  return svg("svg", { width, height: PLOT.height, role: "img", "aria-label": "Speed against error" },
    decades.map((tick) => [
      svg("path", { class: tick === 1 ? "limit" : "grid", d: `M${x(tick)} ${PLOT.top}V${bottom}` }),
      text([x(tick), bottom + 15], "middle", String(Number(tick.toPrecision(1))))]),
    [0, 0.5, 1].map((part) => 1 + part * (fastest - 1)).map((tick) => [
      svg("path", { class: "grid", d: `M${PLOT.left} ${y(tick)}H${right}` }), text([PLOT.left - 6, y(tick) + 4], "end", `${tick.toFixed(2)}\u00d7`)]),
    text([0, 11], "start", "Estimated speed over float32"),
    text([(PLOT.left + right) / 2, PLOT.height - 5], "middle", "Error, in tolerances"),
    svg("polyline", { class: "frontier", points: frontier.map((point) => `${x(point.error)},${y(point.speed_up)}`).join(" ") }),
    trials.map(dot("trial", 4)), chosen.map(dot("result", 6)));
}

function drawCalibration() {
  const { calibration } = report, plot = html("div", { id: "plot" });
  const columns = { At: "wide", Format: "whole", Error: "figure", Time: "figure", "Why not faster": "" };
  const legend = "The line is the estimate for each choice, rings were run on the calibration sets, and the dot is the result on the held-out ones.";
  fill("calibration",
    heading("Formats", "chosen by --precision auto"),
    html("div", { class: "pair" }, html("div", {}, definitions(data.calibrationFacts)),
      calibration.frontier.length && html("div", {}, plot, html("p", { class: "note" }, legend))),
    view.regions.length && firstOf(view.regions, MOST_ROWS, (some) => table(columns, some.map(([node, ...rest]) => [nodeLink(node), ...rest])))).hidden = false;
  const redraw = () => plot.isConnected && plot.replaceChildren(speedPlot(calibration, plot.clientWidth));
  onresize = redraw;
  redraw();
}
