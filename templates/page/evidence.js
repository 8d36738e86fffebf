// The panel that a cell opens: its verdict, each source of evidence, and the reproduction.

const dialog = byId("evidence");
const paragraph = (text, kind = "") => text && element("p", kind ? { class: kind } : {}, text);

function openCell() {
  const operator = operators.find((each) => each.name === view.op);
  const transform = transformNamed(view.under);
  return operator && transform && { operator, transform };
}

async function drawEvidence() {
  const cell = openCell();
  if (!cell) return dialog.close();
  const { operator, transform } = cell;
  const look = operator.cells[transform.column];
  const sections = await unpackEvidence().then(
    (evidence) => evidenceSections(evidence[operator.numbers[transform.column]], look),
    () => [paragraph("This browser cannot unpack the evidence. One from 2023 or later can.")],
  );
  if (view.op !== operator.name || view.under !== transform.name) return;
  const usage = data.weighted ? ` · ${smallPercent(operator.share)} of usage, count ${count(operator.usage)}` : "";
  byId("evidence-title").replaceChildren(
    element("code", {}, operator.name),
    " under ",
    element("code", {}, transform.name),
  );
  byId("evidence-body").replaceChildren(
    paragraph(`${capital(transform.meaning)} · torch ${data.torch}${usage}`, "hint"),
    element("p", { class: `verdict chip ${look.kind.id}` }, element("b", {}, look.kind.sign), look.spoken),
    ...sections.filter(Boolean),
  );
  if (!dialog.open) dialog.showModal();
}

function evidenceSections({ undecided, exemption, measured, samples, doubt, repro, declared }, { source, cause }) {
  const more = [paragraph(samples && `${samples}.`, "hint"), paragraph(doubt && `Inconclusive: ${doubt}`, "hint")];
  return [
    paragraph(undecided),
    source === "none" && paragraph(`To get an answer: ${data.causes[cause][1]}`),
    exemption && exemptionSection(exemption, source === "exemption"),
    measured && verdictSection("Measured", measured, source === "measured", more),
    repro && reproSection(repro),
    declared && verdictSection("Declared", declared, source === "declared", []),
  ];
}

function heading(source, support, decides) {
  return element("h3", {}, `${source}: ${support}`, decides && element("small", {}, "decides the cell"));
}

function exemptionSection([support, reason, place, link], decides) {
  const anchor = /^https?:\/\//i.test(link) && element("a", { href: link, rel: "noreferrer" }, link);
  return element(
    "section",
    {},
    heading("Exemption", capital(support), decides),
    paragraph(reason),
    anchor && element("p", {}, anchor),
    paragraph(decides ? place : `${place}. An exemption never overrides a wrong result or a crash.`, "hint"),
  );
}

function verdictSection(source, verdict, decides, more) {
  const names = (label, list) =>
    list.length && element("p", { class: "names" }, label, ...list.map((name) => element("code", {}, name)));
  const quoted = verdict.source === "measured" && verdict.support === "no";
  return element(
    "section",
    {},
    heading(source, `${capital(verdict.support)} (${spaced(verdict.cause)})`, decides),
    paragraph(verdict.detail, quoted ? "quoted" : ""),
    names("Kernels:", verdict.kernels),
    names("Conditions:", verdict.conditions),
    ...more,
  );
}

function reproSection(script) {
  const code = element("pre", { tabindex: 0, id: "repro" }, script);
  const copy = element("button", { type: "button", "aria-live": "polite" }, "Copy");
  copy.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(script);
      copy.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code);
      copy.textContent = "Selected";
    }
  });
  return element("section", {}, element("div", { class: "top" }, element("h3", {}, "Reproduction"), copy), code);
}
