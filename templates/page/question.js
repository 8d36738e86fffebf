// Reading what is typed, as `opmatrix explain` does: `vmap(grad(F.cross_entropy))`, `attention jvp`, or a pasted error.
// The tables come from analysis/question.py, model/messages.py and data/advice.toml.

// Python writes a pattern's flags at its start, and names a group with `?P`.
function regex(source, flags = "") {
  const [, own = "", rest] = source.match(/^(?:\(\?([is]+)\))?(.*)$/s);
  return new RegExp(rest.replaceAll("(?P<", "(?<"), own + flags);
}

const COLUMN_OF = new Map(data.search.transforms);
const FILLERS = new Set(data.search.fillers);
const PHRASES = data.search.phrases.map(([pattern, name]) => [regex(pattern, "g"), name]);
const [SHORTEST_QUOTE, TELLING_START] = data.search.quote;
const LONGEST_NAME = 200;
const LONGEST_MESSAGE = 10000;

const composition = (steps) => steps.join("(") + ")".repeat(steps.length - 1);

// The column for any spelling, such as `vmapvjp`, `vmap(grad)` or `per_sample_grad`, if the page has it.
function transformNamed(name) {
  const steps = name.match(/\w+/g) ?? [];
  const joined = steps.every((step) => COLUMN_OF.has(step)) && steps.map((step) => COLUMN_OF.get(step)).join("");
  const spelled = (wanted) => wanted && transforms.find(({ spellings }) => spellings.includes(wanted));
  return spelled(name) || spelled(joined) || undefined;
}

// The transforms that a question names, and its subject. It follows `split_question`, which explains the brackets.
function splitQuestion(text) {
  const plain = PHRASES.reduce((question, [pattern, name]) => question.replace(pattern, name), text);
  const [compositions, words, brackets] = [[], [], []];
  let previous = "";
  for (const token of plain.match(/[(),]|[^\s(),]+/g) ?? []) {
    const lower = token.toLowerCase();
    let inside = brackets.at(-1) ?? "function";
    if (token === "(") {
      if (inside === "function" && !COLUMN_OF.has(previous)) inside = previous === ")" ? "options" : "arguments";
      brackets.push(inside);
    } else if (token === ")") {
      brackets.pop();
    } else if (inside === "function" && token === ",") {
      if (brackets.pop()) brackets.push("options");
    } else if (inside === "function" && COLUMN_OF.has(lower)) {
      if (!(compositions.length && ["(", "of", "over"].includes(previous))) compositions.push([]);
      compositions.at(-1).push(lower);
    }
    if (inside === "arguments" || (inside === "function" && !"(),".includes(token) && !COLUMN_OF.has(lower)))
      words.push(token);
    previous = lower;
  }
  // A word by itself may be the start of a name that is still being typed.
  const telling = (word) => !FILLERS.has(word.toLowerCase()) || plain.trim() === word;
  const subject = words.slice(Math.max(words.findIndex(telling), 0), words.findLastIndex(telling) + 1).join(" ");
  return { named: compositions.map(composition), subject };
}

const ERROR_TYPE = /(?<![\w."'(])(?:\w+\.)*\w*(?:Error|Exception|Unsupported|Warning): /g;
const gist = (message) => message.replace(/\.\.\.$/, "").replace(/[\d\s]+/g, "");

function classify(message) {
  const named = message.match(/\baten::\w+(?:\.\w+)?/)?.[0];
  for (const [cause, pattern] of data.search.causes) {
    const match = message.match(regex(pattern));
    const kernel = match?.groups?.kernel ?? named;
    if (match) return { cause, kernel: kernel && !kernel.includes("::") ? `aten::${kernel}` : kernel };
  }
  return { cause: "other", kernel: named };
}

// A pasted error or warning, with or without its type and its traceback. In a log, the last error counts.
function readMessage(text) {
  const log = text.slice(-LONGEST_MESSAGE).replace(/\s+/g, " ");
  const types = [...log.matchAll(ERROR_TYPE)];
  const last = types.findLast(([type]) => !type.endsWith("Warning: ")) ?? types.at(-1);
  const [traceback, message] = last ? [log.slice(0, last.index), log.slice(last.index + last[0].length)] : ["", log];
  const { cause, kernel } = classify(message);
  const holds = ([causes, words, call]) =>
    (!causes.length || causes.includes(cause)) &&
    regex(words).test(message) &&
    regex(call).test(`${kernel ?? ""} ${traceback}`.trim());
  const topic = data.search.topics.slice(0, -1).find(([conditions]) => conditions.some(holds)); // the last fits anything
  const pasted = gist(message);
  const within = (part, whole) => part.length >= SHORTEST_QUOTE && whole.includes(part);
  const quoted = data.search.messages.map(
    (known) => within(known.slice(0, TELLING_START), pasted) || within(pasted, known),
  );
  // Where an operator's runs met the kernel, its cells say whether the polyfill helps.
  const isMeasured = kernel && operators.some(({ kernels }) => kernels.includes(kernel.toLowerCase()));
  const [, [meaning, sentences, skeleton], polyfill] = topic ?? [[], []];
  const advice = topic && [meaning, [...(isMeasured ? [] : polyfill), ...sentences], skeleton];
  return { kernel, quoted, advice, called: new Set(log.match(/\w+(?=\()/g)) };
}
