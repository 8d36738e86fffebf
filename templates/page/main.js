// Connects the controls to the view.

const root = document.documentElement;
const bars = [...document.querySelectorAll(".bar")];

function drawAll() {
  query = readQuery(view.q);
  for (const [key, id] of Object.entries(CONTROLS)) byId(id).value = view[key];
  byId("rows").disabled = Boolean(query.scores);
  byId("columns").disabled = Boolean(query.message);
  byId("transform").disabled = Boolean(query.asked);
  if (query.scores) byId("rows").value = "all";
  if (query.message) byId("columns").value = "all";
  if (query.asked) byId("transform").value = chosenTransform()?.name ?? "";
  for (const bar of bars) bar.setAttribute("aria-pressed", bar.dataset.transform === view.transform);
  byId("reset").disabled = !Object.keys(CONTROLS).some((key) => view[key]);
  byId("overview").hidden = Boolean(view.q.trim()); // the answer belongs right under the question
  drawTable();
  drawPlot();
  drawAnswer();
  drawFaults();
}

function change(values) {
  Object.assign(view, values);
  writeAddress(Boolean(values.op));
  if ("op" in values) drawEvidence();
  else drawAll();
}

function restore() {
  const filters = () => JSON.stringify(Object.keys(CONTROLS).map((key) => view[key]));
  const [before, wasOpen] = [filters(), openCell()];
  readAddress();
  if (filters() !== before) drawAll(); // Back from a cell leaves the table, and the place in it, as they were
  drawEvidence();
  if (wasOpen && !openCell()) focusCell(wasOpen);
}

// A cell that was opened from the list of faults gives the focus back to the list by itself.
function focusCell({ row, transform }) {
  if (!document.activeElement.closest("#faults, #answer"))
    chipAt(listed.indexOf(row), columns.indexOf(transform))?.focus();
}

// On a phone, the table lies far below what was tapped.
function showInTable(values) {
  change(values);
  if (table.getBoundingClientRect().top > innerHeight - 160) byId("operators").scrollIntoView();
}

function setUpMenus() {
  const option = (value, text) => element("option", { value }, text);
  const causes = new Set([...looks].sort((one, other) => one.rank - other.rank).flatMap((look) => look.causes));
  const others = transforms.filter(({ selected }) => !selected);
  byId("cause").append(...[...causes].map((cause) => option(cause, capital(spaced(cause)))));
  byId("transform").append(...transforms.map(({ name, label }) => option(name, label)));
  for (const { name, label, meaning } of transforms) {
    byId("sort").append(option(name, `${label}, worst first`), option(`-${name}`, `${label}, best first`));
    byId("meanings")?.append(element("div", {}, element("dt", {}, code(label)), element("dd", {}, meaning)));
  }
  byId("rows").append(
    option("all", `All ${count(operators.length)}`),
    ...(patterns.length ? [option("patterns", "Code patterns")] : []),
  );
  byId("rows").parentElement.hidden = selection.length === allRows.length;
  byId("columns").append(option("all", `All ${transforms.length}`));
  byId("columns").parentElement.hidden = !others.length;
}

// Wrong values matter outside the selection too, and under any transform.
function setUpWarning() {
  const wrong = operators.filter((operator) => operator.cells.some(STATUSES.wrong));
  const usual = wrong.filter((operator) => operator.cells.some(({ outcome }) => outcome.id === "wrong_value"));
  const names = [...new Set([...usual, ...wrong])].slice(0, 5).map(({ name }) => shortName(name));
  const rest = wrong.length > names.length ? ` and ${count(wrong.length - names.length)} more` : "";
  const lead = `${plural(wrong.length, "operator")}, selected or not, can silently give a wrong value`;
  byId("wrong").hidden = !wrong.length;
  byId("wrong").append(element("b", {}, lead), printable(`: ${names.join(", ")}${rest}.`));
  byId("wrong").addEventListener("click", () =>
    showInTable({ ...NO_FILTERS, rows: "all", columns: "all", transform: "", status: "wrong" }),
  );
}

function setUpTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = (dark) => {
    root.dataset.theme = dark ? "dark" : "light";
    byId("theme").textContent = dark ? "Light theme" : "Dark theme";
  };
  apply(system.matches);
  system.addEventListener("change", () => apply(system.matches));
  byId("theme").addEventListener("click", () => apply(root.dataset.theme !== "dark"));
}

for (const [key, id] of Object.entries(CONTROLS)) {
  // A new search starts afresh, so that no leftover filter hides its answer, and no order buries it.
  const leftovers = key === "q" ? { ...NO_FILTERS, sort: "" } : {};
  byId(id).addEventListener("input", (event) => change({ ...leftovers, [key]: event.target.value }));
}
for (const bar of bars) {
  const name = bar.dataset.transform;
  const chosen = { ...NO_FILTERS, transform: name, status: "lacking", rows: "" };
  bar.addEventListener("click", () =>
    view.transform === name ? change({ transform: "", status: "" }) : showInTable(chosen),
  );
}
table.tHead.addEventListener("click", (event) => {
  const key = event.target.closest("th").dataset.sort;
  change({ sort: (view.sort || "usage") === key ? `-${key}` : key === "usage" ? "" : key });
});
tableBody.addEventListener("click", (event) => {
  const chip = event.target.closest(".chip");
  if (!chip) return;
  const { row, column } = positionOf(chip);
  change({ op: listed[row].name, under: columns[column].name });
});
byId("reset").addEventListener("click", () => {
  change(Object.fromEntries(Object.keys(CONTROLS).map((key) => [key, ""])));
  byId("search").focus();
});
byId("others").addEventListener("click", () => change({ rows: "all" }));
byId("patterns")?.addEventListener("click", () => showInTable({ ...NO_FILTERS, rows: "patterns", transform: "" }));
byId("unfilter").addEventListener("click", () => change(NO_FILTERS));
byId("legend-button").addEventListener("click", ({ target }) => {
  target.setAttribute("aria-expanded", target.getAttribute("aria-expanded") !== "true");
});
byId("skip").addEventListener("click", (event) => {
  event.preventDefault(); // the address holds the view
  tabStop?.focus();
});
byId("search").addEventListener("keydown", (event) => {
  if (event.key !== "ArrowDown" && event.key !== "Enter") return;
  event.preventDefault();
  tabStop?.focus();
});
byId("close").addEventListener("click", () => dialog.close());
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
dialog.addEventListener("close", () => {
  const cell = !dialog.open && openCell();
  if (!cell) return;
  if (history.state?.opensCell) return history.back();
  change({ op: "", under: "", fault: "" });
  focusCell(cell);
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || dialog.open || event.target.matches("input")) return;
  event.preventDefault();
  byId("search").select();
  byId("search").focus();
});
addEventListener("hashchange", restore);

root.classList.add("live");
setUpTheme();
setUpMenus();
setUpWarning();
drawLegend();
readAddress();
drawAll();
drawEvidence();
