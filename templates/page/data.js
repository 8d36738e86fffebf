// The embedded data, and how a cell is shown. Text from the data only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const transforms = data.transforms.map(([name, meaning], column) => ({ name, meaning, column }));
const transformNamed = (name) => transforms.find((transform) => transform.name === name);

// Worst first: the order of sorting and of the legend. Each kind has a word and a sign besides its colour.
const KINDS = [
  { id: "wrong", sign: "!", legend: "No: silently wrong, or crashes" },
  { id: "no", sign: "✕", legend: "No" },
  { id: "fallback", sign: "↻", legend: "No: slow fallback" },
  { id: "unknown", sign: "?", legend: "Unknown" },
  { id: "exempt", sign: "E", legend: "Yes, by exemption" },
  { id: "constant", sign: "(✓)", legend: "Yes: nothing to differentiate" },
  { id: "yes", sign: "✓", legend: "Yes" },
];
const MARKS = [
  { flag: "partial", sign: "◐", legend: "only some samples" },
  { flag: "conditional", sign: "*", legend: "under a condition" },
  { flag: "disagrees", sign: "≠", legend: "declarations disagree" },
];
const WORDS = {
  wrong_result: "Wrong",
  crash: "Crash",
  raises: "Raises",
  fallback: "Fallback",
  xfail: "Xfail",
  skip: "Skipped",
  not_differentiable: "Trivial",
};

const capital = (word) => word[0].toUpperCase() + word.slice(1);
const spaced = (cause) => cause.replaceAll("_", " ");
const count = (number) => number.toLocaleString("en");

function percent(share) {
  if (share <= 0) return "0%";
  if (share >= 1) return "100%";
  return `${Math.min(Math.max(share * 100, 0.1), 99.9).toFixed(1)}%`;
}

const smallPercent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : percent(share));

function kindOf({ support, source, cause }) {
  if (support === "unknown") return "unknown";
  if (support === "yes") return source === "exemption" ? "exempt" : cause === "not_differentiable" ? "constant" : "yes";
  return cause === "wrong_result" || cause === "crash" ? "wrong" : cause === "fallback" ? "fallback" : "no";
}

function makeLook([support, source, cause, partial, conditional, disagrees]) {
  const fields = { support, source, cause, partial, conditional, disagrees };
  const rank = KINDS.findIndex((kind) => kind.id === kindOf(fields));
  const kind = KINDS[rank];
  const word = kind.id === "exempt" ? "Exempt" : (WORDS[fields.cause] ?? capital(fields.support));
  const marks = MARKS.filter((mark) => fields[mark.flag]);
  const meaning = data.causes[fields.cause][0];
  const spoken = [`${capital(fields.support)}: ${meaning}`, ...marks.map((mark) => mark.legend)].join(", ");
  return { ...fields, rank, kind, word, marks, meaning, spoken };
}

const looks = data.looks.map(makeLook);

const operators = data.rows.map(([name, usage, share, numbers], index) => ({
  name,
  usage,
  share,
  index,
  searchText: name.toLowerCase(),
  numbers,
  cells: numbers.map((number) => looks[data.cells[number][0]]),
  kernels: numbers.map((number) => data.cells[number][1].toLowerCase()),
}));

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

const element = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

function chipParts(look) {
  const marks = look.marks.map((mark) => mark.sign).join("");
  return [element("b", {}, look.kind.sign), element("span", {}, look.word), marks && element("i", {}, marks)];
}

let unpacked;

function unpackEvidence() {
  unpacked ??= (async () => {
    const bytes = Uint8Array.from(atob(data.evidence), (character) => character.charCodeAt(0));
    return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
  })();
  return unpacked;
}
