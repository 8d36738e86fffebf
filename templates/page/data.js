// The embedded data, and how a cell is shown. Text from the data only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const transforms = data.transforms.map(([name, meaning, key], column) => ({ name, meaning, key, column }));
const transformNamed = (name) => transforms.find((transform) => transform.name === name);

// Worst first: the order of sorting and of the legend. Each kind has a word and a sign besides its colour.
const KINDS = [
  { id: "wrong", sign: "!", legend: "No: silently wrong, or crashes" },
  { id: "no", sign: "✕", legend: "No" },
  { id: "fallback", sign: "↻", legend: "No: slow fallback" },
  { id: "design", sign: "⊘", legend: "No, by design" },
  { id: "zero", sign: "0", legend: "Runs, but the derivative is silently 0" },
  { id: "unknown", sign: "?", legend: "Unknown" },
  { id: "exempt", sign: "E", legend: "Yes, by exemption" },
  { id: "constant", sign: "(✓)", legend: "Yes: nothing to differentiate" },
  { id: "yes", sign: "✓", legend: "Yes" },
];
const MARKS = [
  { flag: "wrongAtEdges", sign: "‼", legend: "a known issue gives a wrong result" },
  { flag: "issues", sign: "△", legend: "has a known issue" },
  { flag: "partial", sign: "◐", legend: "for some arguments" },
  { flag: "polyfilled", sign: "+", legend: "works with opmatrix.polyfill()" },
  { flag: "conditional", sign: "*", legend: "under a condition" },
  { flag: "disagrees", sign: "≠", legend: "declarations disagree" },
];
const WORDS = {
  wrong_result: "Wrong",
  crash: "Crash",
  raises: "Raises",
  missing_kernel: "No kernel",
  fallback: "Slow",
  xfail: "Xfail",
  skip: "Skipped",
};

const KIND_WORDS = { exempt: "Exempt", design: "Design", zero: "Zero", constant: "Trivial" };

const capital = (word) => word[0].toUpperCase() + word.slice(1);
const spaced = (cause) => cause.replaceAll("_", " ");
const count = (number) => number.toLocaleString("en");

function percent(share) {
  if (share <= 0) return "0%";
  if (share >= 1) return "100%";
  return `${Math.min(Math.max(share * 100, 0.1), 99.9).toFixed(1)}%`;
}

const smallPercent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : percent(share));

function describeUsage({ usage, share }) {
  if (share) return `${smallPercent(share)} of usage, count ${count(usage)}`;
  return usage ? `count ${count(usage)}, not weighed` : `no usage figure in ${data.ranking}`;
}

function kindOf({ support, source, cause, byDesign, dropsDerivative }) {
  if (support === "unknown") return "unknown";
  if (support === "no") {
    if (cause === "wrong_result" || cause === "crash") return "wrong";
    return byDesign ? "design" : cause === "fallback" ? "fallback" : "no";
  }
  if (source === "exemption") return "exempt";
  return dropsDerivative ? "zero" : cause === "not_differentiable" ? "constant" : "yes";
}

const FLAGS = "partial conditional disagrees byDesign dropsDerivative polyfilled issues wrongAtEdges".split(" ");

function makeLook([support, source, cause, ...flags]) {
  const fields = { support, source, cause, ...Object.fromEntries(FLAGS.map((name, index) => [name, flags[index]])) };
  const position = KINDS.findIndex((kind) => kind.id === kindOf(fields));
  const kind = KINDS[position];
  const word = KIND_WORDS[kind.id] ?? WORDS[cause] ?? capital(support);
  const marks = MARKS.filter((mark) => fields[mark.flag]);
  const meaning = fields.dropsDerivative ? "runs, but the derivative is silently 0" : data.causes[cause]?.[0];
  const verdict = `${capital(support)}${fields.byDesign ? ", by design" : ""}: ${meaning ?? spaced(cause)}`;
  const remarks = marks.filter((mark) => mark.flag !== "partial").map((mark) => mark.legend);
  const spoken = [verdict + (fields.partial ? ", for some arguments" : ""), ...remarks].join("; ");
  return { ...fields, rank: fields.wrongAtEdges ? Math.min(position, 0.5) : position, kind, word, marks, spoken };
}

const looks = data.looks.map(makeLook);

// `share` is of the whole ranking. A selected operator has `yes`: the part of its calls that works, by transform.
const operators = data.rows.map(([name, usage, share, numbers, kernels, yes], index) => ({
  name,
  usage,
  share,
  yes,
  index,
  lower: name.toLowerCase(),
  cells: numbers.map((number) => looks[number]),
  kernels: Object.entries(kernels).map(([kernel, columns]) => [kernel.toLowerCase(), columns]),
}));
const selection = operators.filter((operator) => operator.yes);

// Control characters, such as a terminal's colour codes in an error, are no text.
const printable = (child) => (typeof child === "string" ? child.replace(/[\0-\b\v-\x1f\x7f-\x9f]/g, "\ufffd") : child);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, printable(value));
  node.append(...children.filter(Boolean).map(printable));
  return node;
}

const element = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

function chipParts(look) {
  const marks = look.marks.map((mark) => element("u", { class: mark.flag }, mark.sign));
  return [element("b", {}, look.kind.sign), element("span", {}, look.word), marks.length && element("i", {}, ...marks)];
}

let unpacked;

function unpackEvidence() {
  unpacked ??= (async () => {
    const bytes = Uint8Array.from(atob(data.evidence), (character) => character.charCodeAt(0));
    return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
  })();
  return unpacked;
}
