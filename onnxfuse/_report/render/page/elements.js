"use strict";
// The page's data, and ways to build elements. A string only ever becomes a text node or an attribute.

const data = JSON.parse(document.getElementById("data").textContent);
const report = data.report;
const fusedOps = new Map(report.fused_ops.map((op, place) => [op.id, { ...op, opList: data.opLists[place] }]));
const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child !== null) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const largest = (numbers, least) => numbers.reduce((a, b) => Math.max(a, b), least);
const whole = (number) => number.toLocaleString("en-US");
const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}\u2026` : text);
const chip = (kind, text = kind) => html("span", { class: "chip", "data-kind": kind }, text);

function quantity(amount, unit) {
  let power = 0;
  while (power < 5 && amount / 1000 ** power >= 999.95) power += 1;
  return power ? `${(amount / 1000 ** power).toFixed(1)} ${"kMGTP"[power - 1]}${unit}` : `${amount} ${unit}`;
}

// `columns` maps each heading to the class of its cells.
function table(columns, rows) {
  const classes = Object.values(columns);
  const line = (tag, cells) => html("tr", {}, cells.map((cell, place) => html(tag, { class: classes[place] }, cell)));
  return html("table", {}, line("th", Object.keys(columns)), rows.map((cells) => line("td", cells)));
}

function definitions(pairs) {
  const given = pairs.filter(([, text]) => text);
  return html("dl", {}, given.flatMap(([term, text]) => [html("dt", {}, term), html("dd", {}, text)]));
}
