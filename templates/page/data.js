// The embedded data, and how a cell is shown. Text from the data only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const transforms = data.transforms.map((transform, column) => ({ ...transform, column }));

// What happens to the usual call, worst first: the order of sorting. Each has a word and a sign besides its colour.
const OUTCOMES = [
  { id: "wrong_value", colour: "wrong", sign: "!", word: "Wrong", legend: "a wrong value, and no error" },
  { id: "crash", colour: "wrong", sign: "✕", word: "Crash", legend: "the process ends" },
  { id: "nan", colour: "wrong", sign: "!", word: "NaN", legend: "NaN, and no error" },
  { id: "fails", colour: "no", sign: "✕", word: "Raises", legend: "an error" },
  { id: "declared", colour: "no", sign: "✕", word: "No", legend: "by PyTorch's tests or an exemption, not by a run" },
  { id: "constant_input", colour: "no", sign: "!", word: "Wrong", legend: "the derivative by a constant" },
  { id: "dtype", colour: "slow", sign: "≈", word: "Dtype", legend: "the result has another dtype" },
  { id: "by_design", colour: "design", sign: "⊘", word: "By design", legend: "No, on purpose" },
  { id: "slow", colour: "slow", sign: "↻", word: "Slow", legend: "right, but in a loop" },
  {
    id: "corner",
    colour: "corner",
    sign: "◐",
    word: "Works",
    legend: "usual calls work; a corner fails, so it counts as No",
  },
  { id: "unknown", colour: "unknown", sign: "?", word: "Unknown", legend: "nothing decides it" },
  { id: "exempt", colour: "exempt", sign: "E", word: "Exempt", legend: "Yes, by exemption" },
  { id: "trivial", colour: "trivial", sign: "○", word: "Trivial", legend: "Yes: nothing to differentiate" },
  { id: "yes", colour: "yes", sign: "✓", word: "Yes", legend: "" },
];
const MARKS = [
  { flag: "wrongAtEdges", sign: "‼", legend: "a known issue gives a wrong value" },
  { flag: "otherIssues", sign: "△", legend: "another known issue, at an unusual input" },
  { flag: "conditional", sign: "*", legend: "under a condition" },
  { flag: "disagrees", sign: "≠", legend: "PyTorch declares otherwise" },
];
const IN_A_CORNER = {
  wrong_value: "wrong",
  crash: "crashes",
  nan: "NaN",
  slow: "slow",
  dtype: "dtype",
  constant_input: "wrong",
};

const capital = (word) => word[0].toUpperCase() + word.slice(1);
const spaced = (cause) => cause.replaceAll("_", " ");
const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const shortName = (name) => name.replace(/^nn\.functional\./, "F.");

function percent(share) {
  if (share <= 0) return "0%";
  if (share >= 1 - 1e-9) return "100%";
  return `${Math.min(Math.max(share * 100, 0.1), 99.9).toFixed(1)}%`;
}

const smallPercent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : percent(share));

function describeUsage({ usage, share, pattern }) {
  if (pattern) return "a code pattern";
  if (share) return `${smallPercent(share)} of usage`;
  return usage ? `count ${count(usage)}, not weighed` : `no usage figure in ${data.ranking}`;
}

function outcomeOf({ support, source, causes, failures, inALoop }) {
  const usual = failures.find(({ scope }) => scope !== "corner");
  if (support === "unknown") return "unknown";
  if (usual) return usual.effect;
  if (support === "no") return "corner";
  if (inALoop) return "slow";
  if (source === "exemption") return "exempt";
  return causes.includes("not_differentiable") ? "trivial" : "yes";
}

// The small print of a cell: which calls fail, and what helps them. A corner that comes second goes last.
function notesOf({ failures, partial, wrongAtEdges, fixedIn, polyfill, polyfilled }) {
  const [first, second] = failures;
  const inACorner = (effect) => `${IN_A_CORNER[effect] ?? "raises"} in a corner`;
  const calls = ({ scope, effect }) =>
    scope ? { common: "in a usual call", corner: inACorner(effect) }[scope] : partial && "in some calls";
  const help = polyfill && (polyfill === "works" ? "polyfill helps" : "polyfill loops");
  return [
    first ? calls(first) : wrongAtEdges && inACorner("wrong_value"),
    fixedIn ? `Fixed in ${fixedIn}` : help || (polyfilled && "by polyfill"),
    second?.scope === "corner" && inACorner(second.effect),
  ].filter(Boolean);
}

function makeLook({ failures = [], issues = [], ...stored }) {
  const look = { ...stored, issues, failures: failures.map(([effect, scope]) => ({ effect, scope })) };
  look.effects = [...look.failures.map(({ effect }) => effect), ...issues];
  look.wrongAtEdges = issues.includes("wrong_value");
  look.otherIssues = issues.length > 0 && !look.wrongAtEdges;
  const position = OUTCOMES.findIndex(({ id }) => id === outcomeOf(look));
  const outcome = OUTCOMES[position];
  const [marks, notes] = [MARKS.filter(({ flag }) => look[flag]), notesOf(look)];
  const wrongInACorner = outcome.id === "corner" && look.effects.includes("wrong_value");
  const spoken = [
    [outcome.word, outcome.legend].filter(Boolean).join(": "),
    ...notes,
    ...marks.map(({ legend }) => legend),
  ];
  return {
    ...look,
    outcome,
    marks,
    notes,
    rank: position - (look.effects.length ? 0.5 : 0),
    classes: `chip ${outcome.colour}${wrongInACorner ? " silent" : ""}`,
    spoken: spoken.join("; "),
  };
}

const looks = data.looks.map(makeLook);

// The operators, most used first, and then the code patterns. `share` is of the whole ranking.
// A selected operator has `working`: the part of its calls that works, under each selected transform.
const firstPattern = data.rows.length - data.patterns.length;
const allRows = data.rows.map(([name, usage, share, numbers, kernels, messages, working], index) => ({
  name,
  usage,
  share,
  working,
  messages,
  index,
  pattern: data.patterns[index - firstPattern],
  lower: name.toLowerCase(),
  cells: numbers.map((number) => looks[number]),
  kernels: kernels.map((kernel) => kernel.toLowerCase()),
}));
const operators = allRows.slice(0, firstPattern);
const patterns = allRows.slice(firstPattern);
const selection = operators.filter((operator) => operator.working);

// Control characters, such as a terminal's colour codes in an error, are no text.
const printable = (child) => (typeof child === "string" ? child.replace(/[\0-\b\v-\x1f\x7f-\x9f]/g, "\ufffd") : child);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, printable(value));
  node.append(...children.filter(Boolean).map(printable));
  return node;
}

const element = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const code = (text) => element("code", {}, text);
const withCode = (sentence) => sentence.split("`").map((part, index) => (index % 2 ? code(part) : part));
// In a phrase from views/html.py, code stands in a list of its own.
const phrase = (parts = []) => parts.map((part) => (Array.isArray(part) ? code(part[0]) : part));

function button(attributes, onClick, ...children) {
  const node = element("button", { type: "button", ...attributes }, ...children);
  node.addEventListener("click", onClick);
  return node;
}

function chipParts({ outcome, marks, notes }) {
  const signs = marks.map((mark) => element("u", { class: mark.flag }, mark.sign));
  const lead = [
    element("b", {}, outcome.sign),
    element("span", {}, outcome.word),
    marks.length && element("i", {}, ...signs),
  ];
  return [element("span", { class: "lead" }, ...lead), ...notes.map((note) => element("small", {}, note))];
}

const packed = (async () => {
  const bytes = Uint8Array.from(atob(data.evidence), (character) => character.charCodeAt(0));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
})();
