// The page's data, and ways to build elements. A string only ever becomes a text node or an attribute.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const report = data.report;
const ops = report.fused_ops.map((op, place) => ({ ...op, place, title: data.names[place][0], opList: data.names[place][1] }));
const opsById = new Map(ops.map((op) => [op.id, op]));
let view = data.views[0];  // the times on one device

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (name === "style") Object.assign(node.style, value);  // the page's policy forbids the attribute
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function fill(id, ...children) {
  byId(id).replaceChildren();
  return filled(byId(id), {}, children);
}

const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const largest = (numbers, least) => numbers.reduce((a, b) => Math.max(a, b), least);
const whole = (number) => number.toLocaleString("en-US");
const heading = (text, remark) => html("h2", {}, text, remark && html("small", {}, remark));
const chip = (kind, text = kind) => html("span", { class: "chip", "data-kind": kind }, text);
const bar = (share, name, ...children) => html("span", { class: `bar ${name}`, style: { width: `${100 * share}%` } }, children);

function quantity(amount, unit) {
  let power = 0;
  while (power < 5 && amount / 1000 ** power >= 999.95) power += 1;
  return power ? `${(amount / 1000 ** power).toFixed(1)} ${"kMGTP"[power - 1]}${unit}` : `${amount} ${unit}`;
}

// `columns` maps each heading to the class of its cells. In a narrow window a cell shows its own heading.
function table(columns, rows) {
  const entries = Object.entries(columns);
  const cell = (content, place) => html("td", { class: entries[place][1], "data-heading": entries[place][0] }, content);
  return html("table", {},
    html("tr", { class: "headings" }, entries.map(([text, name]) => html("th", { class: name }, text))),
    rows.map((cells) => html("tr", {}, cells.map(cell))));
}

function definitions(pairs) {
  const given = pairs.filter(([, content]) => content && content.length !== 0);
  return html("dl", {}, given.map(([term, content]) => [html("dt", {}, term), html("dd", {}, content)]));
}

// Its content is made when it is first opened, and until then costs neither time nor Tab presses.
function disclosure(summary, content) {
  const open = () => element.children.length === 1 && filled(element, {}, [content()]);
  const element = html("details", { toggle: open }, html("summary", {}, summary));
  return element;
}

// The first few items, and the others behind a disclosure.
function firstOf(items, most, draw) {
  const rest = items.slice(most);
  return [draw(items.slice(0, most)), rest.length && disclosure(`${whole(rest.length)} more`, () => draw(rest))];
}

function copyButton(text, shown) {
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {  // a page that is served without TLS has no clipboard
      getSelection().selectAllChildren(shown);
      button.textContent = "Selected";
    }
  };
  const button = html("button", { class: "copy", click: copy, blur: () => (button.textContent = "Copy") }, "Copy");
  return button;
}

function command(line) {
  const code = html("code", {}, line.split(" ").map((word, place) => [place && " ", html("span", {}, word)]));
  return line && html("div", { class: "command" }, code, copyButton(line, code));
}
