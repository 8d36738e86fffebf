// The panel that a cell opens: what happens to the usual call, what helps, the known issues, and the evidence.

const dialog = byId("evidence");
const paragraph = (text, kind = "") => text && element("p", kind ? { class: kind } : {}, text);
const sentence = (text) => text && element("p", {}, ...withCode(text));
const section = (title, ...parts) => parts.some(Boolean) && element("section", {}, element("h3", {}, title), ...parts);
const nameList = (label, names = []) => names.length && element("p", { class: "names" }, label, ...names.map(code));
const evidenceOf = (all, row, transform) => ({
  failures: [],
  issues: [],
  ...all.cells[all.rows[row.index][transform.column]],
});
const describeCause = (cause) => data.causes[cause]?.[0] ?? spaced(cause);

function openCell() {
  const row = allRows.find(({ name }) => name === view.op || shortName(name) === view.op);
  const transform = transformNamed(view.under);
  return row && transform && { row, transform };
}

async function drawEvidence() {
  const all = await packed;
  const open = openCell();
  if (!open) return dialog.close();
  const { row, transform } = open;
  const [look, cell] = [row.cells[transform.column], evidenceOf(all, row, transform)];
  const parts = [
    verdict(row, look, cell),
    ...cellSections(row, look, cell, all),
    paragraph(`${transform.label}: ${transform.meaning} · torch ${data.torch} · ${describeUsage(row)}`, "hint foot"),
  ];
  byId("evidence-title").replaceChildren(code(shortName(row.name)), " under ", code(transform.label));
  byId("evidence-body").replaceChildren(...parts.filter(Boolean));
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
  dialog.querySelector(".asked")?.scrollIntoView({ block: "nearest" });
}

// Such as "It raises when `max_norm` is set." Only a scope that was measured is claimed.
function whatHappens({ verb, scope, condition }, subject = "It", partial = false) {
  const always = scope === "always" && subject === "It" ? "Every call" : subject;
  const when = condition ? [" ", ...phrase(condition)] : [partial && !scope && " for some arguments"];
  return [`${always} ${verb}`, ...when, "."];
}

// What happens to the usual call comes first, and then what else fails, and what helps.
function verdict(row, look, { failures, issues }) {
  const [first, second] = look.source === "exemption" && look.support === "yes" ? [] : failures;
  const { id, sign, word, legend } = look.outcome;
  let lead = [`${word}: ${legend}.`];
  if (first?.scope === "corner") lead = ["Usual calls work."];
  else if (first) {
    const subject = row.pattern ? "This code" : first.scope === "common" ? "A usual call" : "It";
    lead = [
      { slow: "Works, but slowly. ", by_design: "No, by design. " }[id] ?? "No. ",
      ...whatHappens(first, subject, look.partial),
    ];
  } else if (id === "yes")
    lead = [look.source === "measured" ? "Yes, it works." : "Yes, by PyTorch's tests. No run has confirmed it."];
  else if (id === "trivial" || id === "exempt") lead = [`${legend}.`];
  const help = ({ fixedIn, polyfill }) => [
    fixedIn && element("p", { class: "fixed" }, `Fixed in ${fixedIn}.`),
    sentence(polyfill),
  ];
  const other = (failure) => [
    element(
      "p",
      {},
      ...whatHappens(failure, failure.scope === "corner" || issues.includes(failure) ? "In a corner, it" : "It also"),
    ),
    ...help(failure),
  ];
  const wrong = issues.find(({ effect }) => effect === "wrong_value");
  return element(
    "div",
    { class: `verdict ${look.classes}` },
    element("p", { class: "lead" }, element("b", {}, sign), element("span", {}, ...lead)),
    ...(first ? (first.scope === "corner" ? other(first) : help(first)) : []),
    ...[second, wrong].filter(Boolean).flatMap(other),
    look.polyfilled && sentence("That is with `opmatrix.polyfill()`, whose rules took part."),
  );
}

const TRY_IT = "No run decides this cell. Try your own call with `opmatrix check`.";

function cellSections({ pattern }, look, cell, all) {
  const [first, ...more] = cell.failures;
  const advice = all.advice[cell.advice?.[0] ?? first?.advice];
  const script = first && all.scripts[first.script];
  return [
    pattern && section("The pattern", element("p", {}, ...withCode(pattern.meaning), " As in ", code(pattern.example))),
    section(
      "What happens",
      look.outcome.id === "exempt" && first && element("p", {}, ...whatHappens(first, "When it runs, it")),
      ...(first ? failureParts(first) : [paragraph(cell.detail)]),
      sentence(advice?.[0]),
      look.effects.includes("by_design") && cell.exemption && paragraph(`By design: ${cell.exemption[2]}`),
      nameList("Kernels:", cell.kernels),
      nameList("Conditions:", cell.conditions),
      cell.withoutEdges &&
        paragraph("It was measured without edge inputs, so known issues were not looked for.", "hint"),
    ),
    section(
      "What to do",
      ...adviceParts(advice),
      look.source === "none" && paragraph(`To get an answer: ${data.causes[look.causes[0]][1]}`),
      look.source === "declared" && !advice && look.support === "no" && sentence(TRY_IT),
    ),
    section("Known issues", ...[...more, ...cell.issues].map((issue) => issueDetails(issue, all))),
    section("The traced calls", ...(cell.calls ?? []).map(callLine)),
    script && element("section", {}, ...scriptParts(script, first.command, { id: "repro" })),
    section("Evidence", ...evidenceParts(cell, look)),
  ];
}

function failureParts({ call, message, origin, autograd, others, more }) {
  return [
    element("p", { class: "quoted" }, call && element("b", {}, call), message),
    origin && element("p", {}, "It fails under ", code(origin), " already."),
    autograd && sentence("Ordinary autograd fails in the same way, so this is no gap of `torch.func`."),
    others &&
      element("p", { class: "names" }, "The same fault shows in", ...others.map(code), more && `and ${more} more`),
  ];
}

function adviceParts(advice) {
  if (!advice) return [];
  const [, sentences, skeleton] = advice;
  return [
    element("ul", {}, ...sentences.map((text) => element("li", {}, ...withCode(text)))),
    skeleton && element("pre", { tabindex: 0 }, skeleton),
  ];
}

function issueDetails(issue, all) {
  const [wrong, asked] = [issue.effect === "wrong_value", issue.id === view.fault];
  const script = all.scripts[issue.script];
  return element(
    "details",
    { class: `${wrong ? "wrong" : ""} ${asked ? "asked" : ""}`, ...((wrong || asked) && { open: "" }) },
    element("summary", {}, ...whatHappens(issue), issue.fixedIn && ` Fixed in ${issue.fixedIn}.`),
    ...failureParts(issue),
    sentence(issue.polyfill),
    ...adviceParts(all.advice[issue.advice]),
    script && element("details", {}, element("summary", {}, "Script"), ...scriptParts(script, issue.command, {})),
  );
}

function callLine([call, fraction, support, cause]) {
  const verdict = support === "yes" ? "Yes" : `${capital(support)} (${spaced(cause)})`;
  return element("p", {}, `${smallPercent(fraction)}: ${verdict}, as in `, code(call));
}

const EXEMPTION_KINDS = { test: "about PyTorch's test", by_design: "by design" };

function evidenceParts({ exemption, measured, samples, doubt, declared }, { source }) {
  const heading = (name, verdict, decides) =>
    element("h4", {}, `${name}: ${verdict}`, decides && element("small", {}, "decides the cell"));
  const label = ([support, cause]) => `${capital(support)} (${spaced(cause)})`;
  const parts = [];
  if (measured) {
    parts.push(heading("Measured", label(measured), source === "measured"), paragraph(`${capital(samples)}.`));
    parts.push(paragraph(doubt && `Inconclusive: ${doubt}`, "hint"));
  }
  if (declared) parts.push(heading("Declared", label(declared), source === "declared"), paragraph(declared[2]));
  if (exemption) {
    const [support, kind, reason, place, link] = exemption;
    const overruled = kind === "override" && source !== "exemption";
    const anchor = /^https?:\/\//i.test(link) && element("a", { href: link, rel: "noreferrer" }, link);
    parts.push(
      heading("Exemption", kind === "override" ? capital(support) : EXEMPTION_KINDS[kind], source === "exemption"),
      paragraph(reason),
      anchor && element("p", {}, anchor),
      paragraph(overruled ? `${place}. An exemption never overrides a wrong result or a crash.` : place, "hint"),
    );
  }
  return parts;
}

function scriptParts(script, command, attributes) {
  const listing = element("pre", { tabindex: 0, ...attributes }, script);
  const copy = async ({ target }) => {
    try {
      await navigator.clipboard.writeText(script);
      target.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(listing);
      target.textContent = "Selected";
    }
  };
  return [
    element(
      "div",
      { class: "top" },
      element("h3", {}, "Reproduction"),
      button({ "aria-live": "polite" }, copy, "Copy"),
    ),
    listing,
    command && element("p", { class: "hint" }, "To print it: ", code(command)),
  ];
}
