// Connects the controls to the view.

const root = document.documentElement;
const bars = [...document.querySelectorAll(".bar")];

function drawAll() {
  query = readQuery(view.q);
  for (const [key, id] of Object.entries(CONTROLS)) byId(id).value = view[key];
  byId("rows").disabled = query.matchers.length > 0;
  if (showsAllRows()) byId("rows").value = "all";
  for (const bar of bars) bar.setAttribute("aria-pressed", bar.dataset.transform === view.transform);
  byId("reset").disabled = !Object.keys(CONTROLS).some((key) => view[key]);
  byId("overview").hidden = Boolean(view.q.trim()); // the answer belongs right under the question
  drawTable();
  drawPlot();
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

function focusCell({ operator, transform }) {
  chipAt(listed.indexOf(operator), transform.column)?.focus();
}

// On a phone, the table lies far below what was tapped.
function showInTable(values) {
  change(values);
  if (table.getBoundingClientRect().top > innerHeight - 160) byId("operators").scrollIntoView();
}

function setUpWarning() {
  const wrong = operators.filter((operator) => operator.cells.some(STATUSES.wrong));
  const names = wrong.slice(0, 6).map((operator) => operator.name);
  const lead = `${count(wrong.length)} ${wrong.length === 1 ? "operator" : "operators"} can silently give a wrong result`;
  byId("wrong").hidden = !wrong.length;
  byId("wrong").append(element("b", {}, lead), printable(`: ${names.join(", ")}${wrong.length > 6 ? "…" : ""}`));
  byId("wrong").addEventListener("click", () => showInTable({ rows: "all", status: "wrong", transform: "", cause: "" }));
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
  byId(id).addEventListener("input", (event) => change({ [key]: event.target.value }));
}
for (const bar of bars) {
  const name = bar.dataset.transform;
  const chosen = { transform: name, status: "lacking", rows: "" };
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
  change({ op: listed[row].name, under: transforms[column].name });
});
byId("reset").addEventListener("click", () => {
  change(Object.fromEntries(Object.keys(CONTROLS).map((key) => [key, ""])));
  byId("search").focus();
});
byId("others").addEventListener("click", () => change({ rows: "all" }));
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
  change({ op: "", under: "" });
  focusCell(cell);
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || dialog.open || event.target.matches("input")) return;
  event.preventDefault();
  byId("search").select();
  byId("search").focus();
});
addEventListener("hashchange", restore);

const causes = new Set([...looks].sort((one, other) => one.rank - other.rank).map((look) => look.cause));
byId("cause").append(...[...causes].map((cause) => element("option", { value: cause }, capital(spaced(cause)))));
root.classList.add("live");
setUpTheme();
setUpWarning();
drawHeadings();
drawLegend();
byId("rows").options[1].textContent = `All ${count(operators.length)}`;
byId("rows").parentElement.hidden = selection.length === operators.length;
readAddress();
drawAll();
drawEvidence();
