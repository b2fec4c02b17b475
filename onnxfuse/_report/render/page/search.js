// Finding a node or a fused op, with the best match first.

const MOST_RESULTS = 50;
const entries = [
  ...ops.flatMap((op) => [
    ...op.nodes.map((node) => ({ name: node.name, words: node.op_type, kind: op.kind, op, node: node.name })),
    { name: op.id, words: op.kernels.join(" "), kind: op.kind, op }]),
  ...[...fates].filter(([name]) => !ownerOf.has(name)).map(([name, { kind, words }]) => ({ name, words, kind, node: name })),
].map((entry) => ({ ...entry, lowerName: entry.name.toLowerCase(), lowerWords: entry.words.toLowerCase() }));

// Lower is better, and -1 is no match.
function closeness({ name, lowerName, lowerWords }, wanted, lower) {
  return [
    name === wanted, lowerName === lower, lowerName.endsWith(lower), lowerName.startsWith(lower),
    lowerWords === lower, lowerName.includes(lower), lowerWords.includes(lower),
  ].indexOf(true);
}

function search() {
  const wanted = byId("search").value.trim(), lower = wanted.toLowerCase();
  const found = entries.map((entry) => ({ entry, rank: closeness(entry, wanted, lower) })).filter(({ rank }) => rank >= 0);
  found.sort((a, b) => a.rank - b.rank);
  const where = ({ op, node, kind }) => (!op ? kind : node === undefined || node === op.title ? op.id : `in ${op.title}, ${op.id}`);
  const result = ({ entry }) => link(entry, chip(entry.kind, ""), html("span", { class: "name" }, entry.name), html("span", { class: "faint" }, ` ${where(entry)}`));
  fill("results",
    html("div", { class: "note" }, `${whole(found.length)} found${found.length > MOST_RESULTS ? `, the best ${MOST_RESULTS} listed` : ""}`),
    found.slice(0, MOST_RESULTS).map(result)).hidden = !wanted;
}

function startSearch() {
  const field = byId("search"), results = byId("results");
  const move = (event) => {
    const stops = [field, ...results.querySelectorAll("a")], step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) stops[stops.indexOf(event.target) + step]?.focus();
    else if (event.key === "Enter" && event.target === field) stops[1]?.click();
    else if (event.key === "Escape") field.focus(), (results.hidden = true);
    else return;
    event.preventDefault();
  };
  filled(field, { input: search, focus: search, keydown: move }, []);
  results.addEventListener("keydown", move);
  document.addEventListener("click", (event) => event.target === field || (results.hidden = true));
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === field || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    field.focus();
    field.select();
  });
}
