// From a question to the rows that answer it, each with a score. The lowest is the best.

const SPELLINGS = new Map(data.search.spellings);
const FAMILIES = data.search.families.map(([pattern, rows]) => [new RegExp(`^(?:${pattern})`), rows]);
const AFFIXES = data.search.affixes.map((pattern) => new RegExp(pattern));
// How well a word names a row, best first.
const [NAME, ANY_CASE, SPELLING, LAST_PART, KERNEL, PART, PART_OF_KERNEL, NO_MATCH] = [0, 1, 2, 3, 4, 5, 6, Infinity];

// `aten::add.Tensor`, `torch.ops.aten.add.default` and the autograd node `CdistBackward0` all name a kernel.
function kernelBase(word) {
  const node = word.match(/^([A-Z]\w*Backward)\d*$/);
  if (node) return node[1].replace(/(?<!^)(?<!\d(?=D))(?=[A-Z])/g, "_").toLowerCase();
  return word.match(/(?:\w::|\bops\.\w+\.|^aten\.)(\w+)/)?.[1].toLowerCase();
}

// Peels off what marks a pass, a backend or an implementation, as `explain` does, and collects the rows on the way.
function rowsNamedAfter(base) {
  const found = [];
  while (base) {
    const dotted = base.replace(/^(linalg|fft|special)_/, "$1.");
    const rows = [
      ...operators.filter(({ lower }) => lower === dotted || lower === `nn.functional.${base}`).map(({ name }) => name),
      SPELLINGS.get(base),
      ...FAMILIES.flatMap(([pattern, members]) => (pattern.test(base) ? members : [])),
    ].filter(Boolean);
    found.push(...rows);
    // `index_copy` is an operator of its own, and no implementation of `index`.
    const affixes = rows.length ? AFFIXES.slice(0, -1) : AFFIXES;
    base = affixes.map((affix) => base.replace(affix, "")).find((shorter) => shorter !== base);
  }
  return found;
}

// A function that says how well `word` names a row.
function matcher(word) {
  const base = kernelBase(word);
  const typed = word.replace(/^(torch\.)?(tensor\.)?(?=.)/i, "").replace(/^f\./i, "nn.functional.");
  const lower = typed.toLowerCase();
  const last = base ?? lower.split(".").at(-1);
  const named = last.includes("_") || base ? rowsNamedAfter(last) : [SPELLINGS.get(last)];
  // A prefix that no row has, such as `_C._nn.` or `x.`, says nothing.
  const bare = base || !operators.some((operator) => operator.lower.includes(lower)) ? last : lower;
  return (row) => {
    if (row.name === typed) return NAME;
    if (row.lower === lower) return ANY_CASE;
    if (row.lower === bare) return SPELLING;
    if (row.lower.endsWith(`.${bare}`)) return named.includes(row.name) ? SPELLING : LAST_PART;
    if (base && row.kernels.some((kernel) => kernelBase(kernel) === base)) return LAST_PART;
    if (named.includes(row.name)) return KERNEL;
    if (!bare) return NO_MATCH;
    if (!base && row.lower.includes(bare)) return PART;
    return !row.pattern && row.kernels.some((kernel) => kernel.includes(bare)) ? PART_OF_KERNEL : NO_MATCH;
  };
}

const folded = (text) =>
  text
    .toLowerCase()
    .replace(/\s+/g, "")
    .replace(/^[`'":]+|[`'":]+$/g, "");
const spellingsOf = (pattern) => [pattern.name, pattern.example, ...pattern.words];

// As in `explain`, a pattern's own name comes before any operator, and its other words after one of that very name.
function patternScore({ pattern }, subject) {
  const wanted = folded(subject.match(/^(if|while|assert)\b/)?.[0] ?? subject);
  if (folded(pattern.name) === wanted) return NAME - 1;
  if (spellingsOf(pattern).some((spelling) => folded(spelling) === wanted)) return ANY_CASE + 0.5;
  return spellingsOf({ ...pattern, example: "" }).some((spelling) => folded(spelling).includes(wanted))
    ? PART + 0.5
    : NO_MATCH;
}

function scoresByName(subject) {
  const trimmed = (word) => word.replace(/^[`'"]+|[`'"?:;.,]+$/g, "").replace(/\.__get__$/, "");
  const words = subject
    .replace(/\s*\((.*\)|[^)]*$)/, "")
    .split(" ")
    .map(trimmed)
    .filter(Boolean);
  const each = words.map(matcher);
  // `layer norm` is `layer_norm`.
  const joined = words.length > 1 && words.slice(1).every((word) => /^\w+$/.test(word)) && matcher(words.join("_"));
  const score = (row) => {
    if (row.pattern) return patternScore(row, subject);
    if (!words.length) return NO_MATCH;
    const found = joined && joined(row) < KERNEL ? joined(row) : each.reduce((sum, match) => sum + match(row), 0);
    // A row with answers comes before a like one without.
    return found + (found && row.cells.every(({ support }) => support === "unknown") ? 1.5 : 0);
  };
  return scored(score);
}

// The rows whose runs met the message or its kernel. One that the traceback calls comes first.
function scoresByMessage({ kernel, quoted, called }) {
  const match = kernel && matcher(kernel);
  return scored((row) => {
    const bonus = called.has(row.name.split(".").at(-1)) ? 10 : 0;
    if (!kernel) return row.messages.some((number) => quoted[number]) ? (row.pattern ? 0 : 1) - bonus : NO_MATCH;
    const [met, score] = [row.kernels.includes(kernel.toLowerCase()), match(row)];
    if (met) return (rowsNamedAfter(kernelBase(kernel)).includes(row.name) ? -2 : -1) - bonus;
    return score <= KERNEL && !row.pattern ? score - bonus : NO_MATCH;
  });
}

const scored = (score) => new Map(allRows.map((row) => [row, score(row)]).filter(([, value]) => value < NO_MATCH));

// `scores` is missing if no row was asked for, and `asked` is the transform, which the page may lack.
function readQuery(typed) {
  const text = typed.trim();
  if (text.length <= LONGEST_NAME && !text.match(ERROR_TYPE)) {
    const isPattern = patterns.some(({ pattern }) => spellingsOf(pattern).map(folded).includes(folded(text)));
    const { named, subject } = isPattern ? { named: [], subject: text } : splitQuestion(text);
    const scores = subject ? scoresByName(subject) : undefined;
    if (!scores || scores.size || !subject.includes(" ")) return { scores, asked: named[0] };
  }
  const message = readMessage(text);
  return { scores: scoresByMessage(message), message };
}
