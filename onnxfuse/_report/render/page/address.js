// What is chosen is in the URL, as #op=ID&node=NAME, so that links, reloading and Back work.

const ownerOf = new Map([...ops].reverse().flatMap((op) => op.nodes.map((node) => [node.name, op])));

function addressOf({ op, node }) {
  const parts = Object.entries({ op: op?.id, node }).filter(([, value]) => value !== undefined);
  return `#${new URLSearchParams(parts).toString().replaceAll("%2F", "/")}`;
}

// Nothing if the URL names a section, or is empty.
function addressed() {
  const parts = new URLSearchParams(location.hash.slice(1)), node = parts.get("node") ?? undefined;
  const op = parts.has("op") ? opsById.get(parts.get("op")) : ownerOf.get(node);
  return op || node !== undefined || parts.has("op") ? { op, node: op ? node : node ?? parts.get("op") } : undefined;
}

function link(target, ...children) {
  // Following the address that is already there fires no event.
  const click = (event) => event.currentTarget.hash === location.hash && follow();
  return html("a", { href: addressOf(target), click }, children);
}

const opLink = (op) => link({ op }, chip(op.kind, ""), html("span", { class: "name" }, op.title));
const nodeLink = (node) => link({ node }, html("span", { class: "name" }, node));
