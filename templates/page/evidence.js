// The panel that a cell opens: what happens when it runs, what to do, its known issues, and the evidence.

const dialog = byId("evidence");
const paragraph = (text, kind = "") => text && element("p", kind ? { class: kind } : {}, text);
const code = (text) => element("code", {}, text);
const withCode = (sentence) => sentence.split("`").map((part, index) => (index % 2 ? code(part) : part));
const section = (title, ...parts) =>
  parts.some(Boolean) && element("section", {}, element("h3", {}, title), ...parts);
const nameList = (label, names = []) => names.length && element("p", { class: "names" }, label, ...names.map(code));

function openCell() {
  const operator = operators.find(({ name }) => name === view.op);
  const transform = transformNamed(view.under) ?? readTransform(view.under)?.found;
  return operator && transform && { operator, transform };
}

async function drawEvidence() {
  const cell = openCell();
  if (!cell) return dialog.close();
  const { operator, transform } = cell;
  const look = operator.cells[transform.column];
  const sections = await unpackEvidence().then(
    (all) => cellSections(all.cells[all.rows[operator.index][transform.column]], look, all),
    () => [paragraph("This browser cannot unpack the evidence. One from 2023 or later can.")],
  );
  if (openCell()?.operator !== operator || openCell().transform !== transform) return;
  byId("evidence-title").replaceChildren(code(operator.name), " under ", code(transform.name));
  byId("evidence-body").replaceChildren(
    element("p", { class: `verdict chip ${look.kind.id}` }, element("b", {}, look.kind.sign), look.spoken),
    ...sections.filter(Boolean),
    paragraph(`${transform.name}: ${transform.meaning} · torch ${data.torch} · ${describeUsage(operator)}`, "hint foot"),
  );
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

function cellSections(cell, look, all) {
  const advice = cell.advice && all.advice[cell.advice[0]];
  const script = cell.failure && all.scripts[cell.failure.script];
  const ran = cell.measured && cell.measured[0] !== "unknown";
  return [
    section(
      "What happens",
      look.source === "exemption" && ran && paragraph(`When it runs, it ${describeCause(cell.measured[1])}.`),
      ...(cell.failure ? failureParts(cell.failure) : [paragraph(look.cause === "passed" ? `It works. ${cell.detail}` : cell.detail)]),
      advice?.[0] && element("p", {}, ...withCode(advice[0])),
      look.byDesign && cell.exemption && paragraph(`By design: ${cell.exemption[2]}`),
      nameList("Kernels:", cell.kernels),
      nameList("Conditions:", cell.conditions),
      cell.withoutEdges && paragraph("It was measured without edge inputs, so known issues were not looked for.", "hint"),
    ),
    section(
      "What to do",
      ...adviceParts(advice),
      look.source === "none" && paragraph(`To get an answer: ${data.causes[look.cause][1]}`),
      look.source === "declared" && !advice && look.support === "no" && paragraph(TRY_IT),
    ),
    section(
      "Known issues",
      cell.polyfill && element("p", {}, ...withCode(cell.polyfill)),
      ...(cell.issues ?? []).map((issue) => issueDetails(issue, all)),
    ),
    section("The traced calls", ...(cell.calls ?? []).map(callLine)),
    script && element("section", {}, ...scriptParts(script, { id: "repro" })),
    section("Evidence", ...evidenceParts(cell, look)),
  ];
}

const TRY_IT = "No run decides this cell. Try your own call with opmatrix check.";
const describeCause = (cause) => data.causes[cause]?.[0] ?? spaced(cause);

function failureParts({ call, message, origin, others, more }) {
  return [
    element("p", { class: "quoted" }, call && element("b", {}, call), message),
    origin && element("p", {}, "It fails under ", code(origin), " already."),
    others.length && element("p", { class: "names" }, "Same cause in:", ...others.map(code), more && `and ${more} more`),
  ];
}

function adviceParts(advice) {
  if (!advice) return [];
  const [, sentences, skeleton] = advice;
  return [
    element("ul", {}, ...sentences.map((sentence) => element("li", {}, ...withCode(sentence)))),
    skeleton && element("pre", { tabindex: 0 }, skeleton),
  ];
}

function issueDetails(issue, all) {
  const wrong = issue.cause === "wrong_result";
  const script = all.scripts[issue.script];
  return element(
    "details",
    wrong ? { open: "", class: "wrong" } : {},
    element("summary", {}, `With ${issue.trigger}, it ${describeCause(issue.cause)}`),
    ...failureParts(issue),
    ...adviceParts(all.advice[issue.advice]),
    script && element("details", {}, element("summary", {}, "Script"), ...scriptParts(script, {})),
  );
}

function callLine([call, fraction, support, cause]) {
  const verdict = support === "yes" ? "Yes" : `${capital(support)} (${spaced(cause)})`;
  return element("p", {}, `${smallPercent(fraction)}: ${verdict}, as in `, code(call));
}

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

const EXEMPTION_KINDS = { test: "about PyTorch's test", by_design: "by design" };

function scriptParts(script, attributes) {
  const listing = element("pre", { tabindex: 0, ...attributes }, script);
  const copy = element("button", { type: "button", "aria-live": "polite" }, "Copy");
  copy.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(script);
      copy.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(listing);
      copy.textContent = "Selected";
    }
  });
  return [element("div", { class: "top" }, element("h3", {}, "Reproduction"), copy), listing];
}
