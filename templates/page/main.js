// Connects the controls to the view.

const root = document.documentElement;
const bars = [...document.querySelectorAll(".bar")];

function drawAll() {
  for (const [key, id] of Object.entries(CONTROLS)) byId(id).value = view[key];
  for (const bar of bars) bar.setAttribute("aria-pressed", bar.dataset.transform === view.transform);
  byId("reset").disabled = !Object.keys(CONTROLS).some((key) => view[key]);
  byId("overview").hidden = Boolean(view.q.trim()); // the answer belongs right under the question
  drawTable();
  drawPlot();
}

function change(values) {
  Object.assign(view, values);
  writeAddress();
  if ("op" in values) drawEvidence();
  else drawAll();
}

function restore() {
  readAddress();
  drawAll();
  drawEvidence();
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
  const chosen = { transform: name, status: "lacking" };
  bar.addEventListener("click", () => change(view.transform === name ? { transform: "", status: "" } : chosen));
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
  change({ op: "", under: "" });
  chipAt(listed.indexOf(cell.operator), cell.transform.column)?.focus();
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
drawLegend();
restore();
