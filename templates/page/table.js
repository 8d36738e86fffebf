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
  const usage = { class: "usage", title: `Count: ${count(operator.usage)}` };
  const cells = operator.cells.map((look, column) => {
    const label = `${operator.name} under ${transforms[column].name}. ${look.spoken}`;
    const button = { type: "button", class: `chip ${look.kind.id}`, tabindex: -1, "aria-label": label, title: label };
    const dimmed = view.transform && view.transform !== transforms[column].name;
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
  setTabStop(chipAt(0, transformNamed(view.transform)?.column ?? 0));
  byId("empty").hidden = listed.length > 0;
  const share = listed.length === operators.length ? 1 : listed.reduce((sum, operator) => sum + operator.share, 0);
  const usage = data.weighted ? `, ${smallPercent(share)} of usage` : "";
  byId("count").textContent = `${count(listed.length)} of ${count(operators.length)} operators${usage}`;
  const sort = view.sort || "usage";
  for (const heading of table.tHead.rows[0].cells) {
    const key = heading.dataset.sort;
    const descending = sort.startsWith("-") !== (key === "usage");
    if (sort.replace(/^-/, "") === key) heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    else heading.removeAttribute("aria-sort");
    heading.classList.toggle("chosen", key === view.transform);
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

function drawLegend() {
  const kinds = KINDS.filter((kind) => looks.some((look) => look.kind === kind)).reverse();
  const marks = MARKS.filter((mark) => looks.some((look) => look[mark.flag]));
  byId("legend").append(
    ...kinds.map((kind) => element("li", {}, element("b", { class: `chip ${kind.id}` }, kind.sign), kind.legend)),
    ...marks.map((mark) => element("li", {}, element("b", {}, mark.sign), mark.legend)),
  );
}
