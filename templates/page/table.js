// The table. Rows are added as the reader scrolls, and the whole grid is one stop for the Tab key.

const ROWS_AT_A_TIME = 200;
const table = byId("matrix");
const tableBody = table.tBodies[0];
let listed = []; // the rows that the view holds
let drawn = []; // the elements of the first of them
let columns = [];
let tabStop = null;

// A name breaks only after a dot, an underscore or a bracket.
const breakable = (name) =>
  name.split(/(?<=[^_.][_.(])(?=[^_)])/).flatMap((part, index) => [index && element("wbr"), part]);

function tableRow(row) {
  const chosen = chosenTransform();
  const cells = columns.map((transform) => {
    const look = row.cells[transform.column];
    const label = `${shortName(row.name)} under ${transform.label}. ${look.spoken}`;
    const attributes = { type: "button", class: look.classes, tabindex: -1, "aria-label": label, title: label };
    const dimmed = chosen && chosen !== transform;
    return element("td", dimmed ? { class: "aside" } : {}, element("button", attributes, ...chipParts(look)));
  });
  const name = element("code", {}, ...breakable(shortName(row.name)));
  const usage = { class: "usage", title: capital(describeUsage(row)) };
  return element(
    "tr",
    { "data-operator": row.name },
    element("th", { scope: "row", title: row.pattern?.meaning.replaceAll("`", "") ?? row.name }, name),
    element("td", usage, !row.pattern && (row.share ? smallPercent(row.share) : "–")),
    ...cells,
  );
}

function groupHeading({ pattern }) {
  const words = pattern
    ? [element("b", {}, "Code patterns"), " Ways of writing code. The counts of operators leave them out."]
    : [element("b", {}, "Operators")];
  return element("tr", { class: "group" }, element("td", { colspan: columns.length + 2 }, ...words));
}

function showRows(total) {
  for (const row of listed.slice(drawn.length, total)) {
    if (Boolean(row.pattern) !== Boolean(listed[drawn.length - 1]?.pattern)) tableBody.append(groupHeading(row));
    drawn.push(tableBody.appendChild(tableRow(row)));
  }
  const left = listed.length - drawn.length;
  byId("more").hidden = !left;
  byId("more").textContent = `Show the other ${count(left)}`;
}

// The totals count the operators that are listed, or the code patterns if there is nothing else.
function drawHeadings() {
  const counted = listed.some((row) => !row.pattern) ? listed.filter((row) => !row.pattern) : listed;
  const [usage, heading] = [table.querySelector("th.usage"), document.activeElement.closest("th.transform")];
  while (usage.nextElementSibling) usage.nextElementSibling.remove();
  for (const { name, label, meaning, column } of columns) {
    const [yes, no, unknown] = ["yes", "no", "unknown"].map(
      (word) => counted.filter(({ cells }) => cells[column].support === word).length,
    );
    const totals = [`${count(yes)} Yes`, `${count(no)} No`, unknown && `${count(unknown)} ?`].filter(Boolean);
    const title = `${capital(meaning)}. Of the rows listed, ${yes} are Yes, ${no} No and ${unknown} Unknown.`;
    const small = element("small", {}, ...totals.map((total) => element("span", {}, total)));
    const sorter = element("button", { type: "button", title }, element("code", {}, ...breakable(label)), small);
    usage.parentElement.append(element("th", { scope: "col", class: "transform", "data-sort": name }, sorter));
    if (heading?.dataset.sort === name) sorter.focus();
  }
  const sort = view.sort || "usage";
  for (const cell of usage.parentElement.cells) {
    const key = cell.dataset.sort;
    const descending = sort.startsWith("-") !== (key === "usage");
    if (sort.replace(/^-/, "") === key) cell.setAttribute("aria-sort", descending ? "descending" : "ascending");
    else cell.removeAttribute("aria-sort");
    cell.classList.toggle("chosen", key === chosenTransform()?.name);
  }
  table.style.setProperty("--columns", columns.length);
  table.classList.toggle("wide", columns.length > 11);
}

function describeListed() {
  const shown = listed.filter((row) => !row.pattern);
  const among = query.scores || view.rows ? operators : selection;
  const share = shown.reduce((sum, operator) => sum + operator.share, 0);
  const ofOperators = `${count(shown.length)} of ${plural(among.length, "operator")}${share ? `, ${smallPercent(share)} of all usage` : ""}`;
  const ofPatterns = plural(listed.length - shown.length, "code pattern");
  if (shown.length === listed.length) return ofOperators;
  return shown.length ? `${ofOperators}; ${ofPatterns}` : ofPatterns;
}

function drawTable() {
  [listed, drawn, columns] = [visibleRows(), [], shownTransforms()];
  tableBody.replaceChildren();
  drawHeadings();
  showRows(ROWS_AT_A_TIME);
  setTabStop(chipAt(0, Math.max(columns.indexOf(chosenTransform()), 0)));
  const hidden = query.scores ? query.scores.size - listed.length : 0;
  byId("count").textContent = describeListed();
  byId("unfilter").hidden = !hidden;
  byId("unfilter").textContent = `The filters hide ${plural(hidden, "row")} that the search found. Clear them`;
  byId("empty").hidden = Boolean(listed.length || hidden);
  byId("others").hidden = Boolean(query.scores || view.rows) || selection.length === operators.length;
}

function chipAt(row, column) {
  if (row >= drawn.length) showRows(row + ROWS_AT_A_TIME);
  return drawn[row]?.querySelectorAll(".chip")[column];
}

function positionOf(chip) {
  const row = chip.closest("tr");
  return { row: drawn.indexOf(row), column: [...row.querySelectorAll(".chip")].indexOf(chip) };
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
  chipAt(within(target[0], listed.length), within(target[1], columns.length)).focus();
});
byId("more").addEventListener("click", () => {
  const next = drawn.length;
  showRows(listed.length);
  chipAt(next, 0)?.focus();
});
new IntersectionObserver(
  (entries) => entries.some((entry) => entry.isIntersecting) && showRows(drawn.length + ROWS_AT_A_TIME),
  { rootMargin: "1200px" },
).observe(byId("more"));

function drawLegend() {
  const outcomes = OUTCOMES.filter((outcome) => looks.some((look) => look.outcome === outcome)).reverse();
  const marks = MARKS.filter((mark) => looks.some((look) => look[mark.flag]));
  const polyfill = looks.some((look) => look.polyfill) && {
    sign: "polyfill helps",
    legend: "it was measured to work inside opmatrix.polyfill()",
  };
  byId("legend").append(
    ...outcomes.map(({ colour, sign, word, legend }) =>
      element("li", {}, element("b", { class: `chip ${colour}` }, `${sign} ${word}`), legend),
    ),
    ...[...marks, polyfill]
      .filter(Boolean)
      .map(({ flag, sign, legend }) => element("li", {}, element("b", { class: flag ?? "note" }, sign), legend)),
  );
}
