// The list of faults, worst and most used first, and the answer that stands right under a question.

// On a narrow screen the list stands above the table, so fewer of its kinds start open.
const NARROW = matchMedia("(max-width: 1040px)").matches;
const OPEN_AT_FIRST = NARROW ? 6 : 24;

function faultItem({ id, sentence, helps, operators: names, example }) {
  const open = () => change({ op: example[0], under: example[1], fault: id });
  const found = query.scores && listed.find(({ name }) => names.includes(name));
  const also =
    found &&
    found.name !== example[0] &&
    element("span", { class: "hint" }, " The same fault shows in ", code(shortName(found.name)), ".");
  const badges = helps.flatMap((help) => [" ", element("small", {}, help)]);
  return element("li", {}, button({}, open, ...phrase(sentence), ".", also, ...badges));
}

// Beside the totals the list scrolls, so each kind has a link above it.
function kindLink(group) {
  const show = () => {
    group.open = true;
    group.parentElement.scrollTop = group.offsetTop;
  };
  return button({}, show, group.firstChild.textContent);
}

// The selection's faults are those of `opmatrix report`. Under a search, they are those of the rows that it found.
async function drawFaults() {
  const { faults } = await packed;
  const names = new Set(listed.map(({ name }) => name));
  const everything = query.scores || view.rows === "all";
  const shown = (everything ? faults.all : faults.selected).filter(
    (fault) => !query.scores || fault.operators.some((name) => names.has(name)),
  );
  let room = OPEN_AT_FIRST;
  const groups = data.kinds.map(([kind, heading, meaning]) => {
    const items = shown.filter((fault) => fault.kind === kind).map(faultItem);
    const open = items.length <= room || (room === OPEN_AT_FIRST && !NARROW);
    room -= items.length;
    const summary = element("summary", {}, element("b", {}, heading), ` ${count(items.length)}`);
    return (
      items.length &&
      element(
        "details",
        { "data-kind": kind, ...(open && { open: "" }) },
        summary,
        paragraph(meaning, "hint"),
        element("ol", {}, ...items),
      )
    );
  });
  const toMend = shown.filter(({ kind }) => kind !== "by_design").length; // as `count_faults` counts
  const whose = query.scores ? "the operators found" : everything ? "all operators" : "the selection";
  byId("faults-title").textContent =
    `${toMend ? plural(toMend, "fault") : "No faults"} in ${whose}${toMend > 1 ? ", worst and most used first" : ""}`;
  byId("fault-list").replaceChildren(...groups.filter(Boolean));
  byId("fault-kinds").replaceChildren(...groups.filter(Boolean).map(kindLink));
  byId("faults").hidden = Boolean(query.scores) && !shown.length;
  byId(query.scores ? "found" : "beside").append(byId("faults"));
}

async function drawAnswer() {
  const all = await packed;
  const [row, transform] = [query.scores && listed[0], chosenTransform()];
  const { asked, message } = query;
  let parts = [];
  if (asked && !transform) {
    parts = [
      sentence(
        `This page has no column for \`${asked}\`. To measure it, run \`opmatrix explain NAME --transforms '${asked}'\`.`,
      ),
    ];
  } else if (message?.advice) {
    const kernel = message.kernel ? `The kernel is \`${message.kernel}\`. ` : "";
    const rows = listed.length && paragraph("The rows below may be where it comes from.", "hint");
    parts = [element("h2", {}, ...withCode(kernel + message.advice[0])), ...adviceParts(message.advice), rows];
  } else if (row && transform && !message) {
    const title = element("h2", {}, code(shortName(row.name)), " under ", code(transform.label));
    const details = button({}, () => change({ op: row.name, under: transform.name }), "Details");
    parts = [
      element("div", { class: "top" }, title, details),
      verdict(row, row.cells[transform.column], evidenceOf(all, row, transform)),
    ];
  }
  byId("answer").replaceChildren(...parts.filter(Boolean));
  byId("answer").hidden = !parts.length;
}
