// The view: search, filters, sorting and the open cell. It lives in the address, so that a link restores it.

const CONTROLS = {
  q: "search",
  rows: "rows",
  columns: "columns",
  transform: "transform",
  status: "status",
  cause: "cause",
  sort: "sort",
};
const NO_FILTERS = { status: "", cause: "" };
const view = { ...Object.fromEntries(Object.keys(CONTROLS).map((key) => [key, ""])), op: "", under: "", fault: "" };
let query = readQuery("");

const STATUSES = {
  // Where no scope was measured, it is known that a usual call fails only if every call does.
  usual: (look) =>
    look.failures.some(({ scope, effect }) => effect !== "slow" && (scope ? scope !== "corner" : !look.partial)),
  corner: (look) => look.failures.some(({ scope }) => scope === "corner"),
  slow: (look) => look.effects.includes("slow") || look.inALoop,
  wrong: (look) => look.effects.includes("wrong_value"),
  nan: (look) => look.effects.includes("nan"),
  dtype: (look) => look.effects.includes("dtype"),
  no: (look) => look.support === "no",
  unknown: (look) => look.support === "unknown",
  lacking: (look) => look.support !== "yes" || STATUSES.slow(look),
  yes: (look) => look.support === "yes" && !STATUSES.wrong(look),
  issues: (look) => look.issues.length > 0,
  design: (look) => look.effects.includes("by_design"),
  fixed: (look) => look.fixedIn,
  polyfill: (look) => look.polyfill || look.polyfilled,
  exempt: (look) => look.source === "exemption",
  partial: (look) => look.partial,
  disagrees: (look) => look.disagrees,
};

// A transform in the search comes before the one in the menu.
const chosenTransform = () => transformNamed(query.asked ?? view.transform);

// An error may have been met under any transform, so a pasted one shows them all.
function shownTransforms() {
  const asked = [chosenTransform(), transformNamed(view.sort.replace(/^-/, ""))];
  return transforms.filter(
    (transform) => transform.selected || view.columns || query.message || asked.includes(transform),
  );
}

function readAddress() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const key of Object.keys(view)) {
    const given = parameters.get(key) ?? "";
    const value = ["transform", "sort"].includes(key)
      ? given.replace(/[^-].*/, (name) => transformNamed(name)?.name ?? name)
      : given;
    const options = key in CONTROLS && byId(CONTROLS[key]).options;
    view[key] = !options || [...options].some((option) => option.value === value) ? value : "";
  }
}

// An open cell gets an entry of its own in the history, so that Back closes it.
function writeAddress(opensCell) {
  const fields = new URLSearchParams(Object.entries(view).filter(([, value]) => value)).toString();
  try {
    const address = location.href.split("#")[0] + (fields && `#${fields}`);
    if (opensCell) history.pushState({ opensCell }, "", address);
    else history.replaceState(null, "", address);
  } catch {
    // A sandboxed frame may not change its address. The page works without.
  }
}

// The rows that the filters choose from. A search reaches every row.
function candidateRows() {
  if (query.scores) return [...query.scores.keys()];
  if (view.rows) return view.rows === "patterns" ? patterns : allRows;
  return data.patternsSelected ? [...selection, ...patterns] : selection;
}

function filtered(rows) {
  const columns = chosenTransform() ? [chosenTransform()] : shownTransforms();
  const hasStatus = STATUSES[view.status] ?? (() => true);
  return rows.filter((row) => {
    const cells = columns.map(({ column }) => row.cells[column]);
    if (view.status === "yes" && !cells.every(hasStatus)) return false;
    return cells.some((look) => hasStatus(look) && (!view.cause || look.causes.includes(view.cause)));
  });
}

function ordering() {
  const key = view.sort.replace(/^-/, "");
  const [transform, columns] = [transformNamed(key), shownTransforms()];
  if (key === "name") return (row) => shortName(row.name).toLowerCase();
  if (key === "gaps") return (row) => -columns.filter(({ column }) => STATUSES.no(row.cells[column])).length;
  if (transform) return (row) => row.cells[transform.column].rank;
  return (row) => (key === "usage" || !query.scores ? row.index : query.scores.get(row));
}

// The code patterns stay together: after the operators, unless one of them is the best match for the search.
function visibleRows() {
  const key = ordering();
  const direction = view.sort.startsWith("-") ? -1 : 1;
  const rows = filtered(candidateRows()).sort(
    (one, other) => direction * ((key(one) > key(other)) - (key(one) < key(other))),
  );
  const groups = [rows.filter((row) => !row.pattern), rows.filter((row) => row.pattern)];
  return (query.scores && rows[0]?.pattern ? groups.reverse() : groups).flat();
}
