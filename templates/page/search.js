// From what a reader types to rows and a column: any spelling of an operator or a kernel, and `attention jvp`.

const SPELLINGS = new Map(data.search.spellings);
const COLUMN_OF = new Map(data.search.transforms);
const FAMILIES = data.search.families.map(([pattern, rows]) => [new RegExp(`^(?:${pattern})`), rows]);
const AFFIXES = data.search.affixes.map((pattern) => new RegExp(pattern));
const FILLERS = new Set("can i use does do is work works with under in of on the a an and for through over".split(" "));
const PHRASES = [
  [/per[- ]sample grad(ient)?s?/gi, "per_sample_grad"],
  [/forward[- ](mode|ad)\b( ad\b)?/gi, "jvp"],
  [/reverse[- ]mode( ad\b)?/gi, "vjp"],
  [/torch\.(func\.)?(?=(vmap|grad|vjp|jvp|jacrev|jacfwd|hessian|compile|export)\b)/g, ""],
];
// How well a word names a row, best first.
const [NAME, ANY_CASE, SPELLING, LAST_PART, KERNEL, PART, PART_OF_KERNEL, NO_MATCH] = [0, 1, 2, 3, 4, 5, 6, Infinity];

// Takes `jvp`, `jacrev` or `vmap(grad)`. It returns null for any other word, and no column for one that was not measured.
function readTransform(word) {
  const names = word.toLowerCase().replaceAll("-", "_").match(/\w+/g) ?? [];
  if (!names.length || word.includes(".") || !names.every((name) => COLUMN_OF.has(name))) return null;
  const name = names.join("(") + ")".repeat(names.length - 1);
  const column = names.map((step) => COLUMN_OF.get(step)).join("");
  return { name, found: transformNamed(name) ?? transforms.find((transform) => transform.key === column) };
}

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

// A function that says how well `word` names a row, given the column that is chosen.
function matcher(word) {
  const base = kernelBase(word);
  const typed = word.replace(/^(torch\.)?(tensor\.)?(?=.)/i, "").replace(/^f\./i, "nn.functional.");
  const lower = typed.toLowerCase();
  const last = base ?? lower.split(".").at(-1);
  const named = last.includes("_") || base ? rowsNamedAfter(last) : [SPELLINGS.get(last)];
  // A prefix that no row has, such as `_C._nn.` or `x.`, says nothing.
  const bare = base || !operators.some((operator) => operator.lower.includes(lower)) ? last : lower;
  return (operator, column) => {
    if (operator.name === typed) return NAME;
    if (operator.lower === lower) return ANY_CASE;
    if (operator.lower === bare) return SPELLING;
    if (operator.lower.endsWith(`.${bare}`)) return named.includes(operator.name) ? SPELLING : LAST_PART;
    const met = operator.kernels.filter(([, columns]) => column === undefined || columns.includes(column));
    if (base && met.some(([kernel]) => kernelBase(kernel) === base)) return LAST_PART;
    if (named.includes(operator.name)) return KERNEL;
    if (!bare) return NO_MATCH;
    if (!base && operator.lower.includes(bare)) return PART;
    return met.some(([kernel]) => kernel.includes(bare)) ? PART_OF_KERNEL : NO_MATCH;
  };
}

function readQuery(text) {
  const plain = PHRASES.reduce((query, [phrase, name]) => query.replace(phrase, name), text);
  let words = (plain.replace(/\s*\(\s*/g, "(").match(/[^\s,]+/g) ?? []).slice(0, 200);
  words = words.map((word) => word.replace(/^[`'"]+|[`'"?:;.]+$/g, "").replace(/\.__get__$/, "")).filter(Boolean);
  const transform = words.map(readTransform).find(Boolean);
  let rest = words.filter((word) => !readTransform(word) && (words.length === 1 || !FILLERS.has(word.toLowerCase())));
  rest = rest.map((word) => word.replace(/(?<=\w)\(.*/, ""));
  // Of a pasted message, only the kernel counts.
  const kernels = [rest.filter(kernelBase), rest.filter((word) => /^\w*_\w+$/.test(word))].find((found) => found.length);
  const pasted = rest.length > 4 && kernels;
  return { transform: pasted ? null : transform, matchers: (pasted ? kernels.slice(0, 1) : rest).map(matcher) };
}
