// The table. Rows are added as the reader scrolls, and the whole grid is one stop for the Tab key.

const ROWS_AT_A_TIME = 200;
const table = byId("matrix");
const tableBody = table.tBodies[0];
let listed = [];
let tabStop = null;

function nameParts(name) {
  const cut = name.lastIndexOf(".") + 1;
  const words = name.slice(cut).split(/(?<=[^_]_)(?=[^_])/);
  return [cut && element("span", {}, name.slice(0, cut)), ...words.flatMap((word) => [element("wbr"), word])];
}

function tableRow(operator) {
  const usage = { class: "usage", title: capital(describeUsage(operator)) };
  const chosen = chosenTransform();
  const cells = operator.cells.map((look, column) => {
    const label = `${operator.name} under ${transforms[column].name}. ${look.spoken}`;
    const button = { type: "button", class: `chip ${look.kind.id}`, tabindex: -1, "aria-label": label, title: label };
    const dimmed = chosen && chosen.column !== column;
    return element("td", dimmed ? { class: "aside" } : {}, element("button", button, ...chipParts(look)));
  });
  return element(
    "tr",
    { "data-operator": operator.name },
    element("th", { scope: "row" }, element("code", {}, ...nameParts(operator.name))),
    element("td", usage, operator.share ? smallPercent(operator.share) : "–"),
    ...cells,
  );
}

function showRows(total) {
  tableBody.append(...listed.slice(tableBody.rows.length, total).map(tableRow));
  const left = listed.length - tableBody.rows.length;
  byId("more").hidden = !left;
  byId("more").textContent = `Show the other ${count(left)}`;
}

function drawTable() {
  listed = visibleOperators();
  tableBody.replaceChildren();
  showRows(ROWS_AT_A_TIME);
  setTabStop(chipAt(0, chosenTransform()?.column ?? 0));
  byId("empty").hidden = listed.length > 0;
  const among = showsAllRows() ? operators : selection;
  const share = listed.reduce((sum, operator) => sum + operator.share, 0);
  const usage = share ? `, ${smallPercent(share > 1 - 1e-9 ? 1 : share)} of all usage` : "";
  byId("count").textContent = `${count(listed.length)} of ${count(among.length)} operators${usage}`;
  byId("others").hidden = among.length === operators.length;
  const lacking = query.transform && !query.transform.found && query.transform.name;
  byId("no-column").hidden = !lacking;
  byId("no-column").textContent = `This page has no column for ${lacking}. To measure it, run opmatrix explain NAME --transforms '${lacking}'.`;
  const sort = view.sort || "usage";
  for (const heading of table.tHead.rows[0].cells) {
    const key = heading.dataset.sort;
    const descending = sort.startsWith("-") !== (key === "usage");
    if (sort.replace(/^-/, "") === key) heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    else heading.removeAttribute("aria-sort");
    heading.classList.toggle("chosen", key === chosenTransform()?.name);
  }
}

function chipAt(row, column) {
  if (row >= tableBody.rows.length) showRows(row + ROWS_AT_A_TIME);
  return tableBody.rows[row]?.querySelectorAll(".chip")[column];
}

function positionOf(chip) {
  const row = chip.closest("tr");
  return { row: row.sectionRowIndex, column: [...row.querySelectorAll(".chip")].indexOf(chip) };
}

function setTabStop(chip) {
  if (tabStop) tabStop.tabIndex = -1;
  tabStop = chip;
  if (tabStop) tabStop.tabIndex = 0;
}

tableBody.addEventListener("focusin", (event) => event.target.matches(".chip") && setTabStop(event.target));
tableBody.addEventListener("keydown", (event) => {
  if (!event.target.matches(".chip") || event.altKey || event.metaKey) return;
  const { row, column } = positionOf(event.target);
  const target = {
    ArrowUp: [row - 1, column],
    ArrowDown: [row + 1, column],
    ArrowLeft: [row, column - 1],
    ArrowRight: [row, column + 1],
    PageUp: [row - 15, column],
    PageDown: [row + 15, column],
    Home: [event.ctrlKey ? 0 : row, 0],
    End: [event.ctrlKey ? Infinity : row, Infinity],
  }[event.key];
  if (!target) return;
  event.preventDefault();
  const within = (index, size) => Math.min(Math.max(index, 0), size - 1);
  chipAt(within(target[0], listed.length), within(target[1], transforms.length)).focus();
});
byId("more").addEventListener("click", () => {
  const next = tableBody.rows.length;
  showRows(listed.length);
  chipAt(next, 0)?.focus();
});
new IntersectionObserver(
  (entries) => entries.some((entry) => entry.isIntersecting) && showRows(tableBody.rows.length + ROWS_AT_A_TIME),
  { rootMargin: "1200px" },
).observe(byId("more"));

// Each heading counts the selection, like the bars.
function drawHeadings() {
  for (const [column, heading] of [...table.tHead.querySelectorAll(".transform small")].entries()) {
    const total = (support) => selection.filter(({ cells }) => cells[column].support === support).length;
    heading.textContent = `✓${total("yes")} ✕${total("no")}`;
    heading.parentElement.title = `${transforms[column].meaning}: ${total("yes")} Yes, ${total("no")} No, ${total("unknown")} Unknown`;
  }
}

function drawLegend() {
  const kinds = KINDS.filter((kind) => looks.some((look) => look.kind === kind)).reverse();
  const marks = MARKS.filter((mark) => looks.some((look) => look[mark.flag]));
  byId("legend").append(
    ...kinds.map((kind) => element("li", {}, element("b", { class: `chip ${kind.id}` }, kind.sign), kind.legend)),
    ...marks.map((mark) => element("li", {}, element("b", { class: mark.flag }, mark.sign), mark.legend)),
  );
}
