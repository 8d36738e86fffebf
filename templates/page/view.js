// The view: search, filters, sorting and the open cell. It lives in the address, so that a link restores it.

const CONTROLS = { q: "search", rows: "rows", transform: "transform", status: "status", cause: "cause", sort: "sort" };
const view = { q: "", rows: "", transform: "", status: "", cause: "", sort: "", op: "", under: "" };
let query = readQuery("");

const STATUSES = {
  no: (look) => look.support === "no",
  unknown: (look) => look.support === "unknown",
  lacking: (look) => look.support !== "yes",
  yes: (look) => look.support === "yes",
  wrong: (look) => look.cause === "wrong_result" || look.wrongAtEdges,
  issues: (look) => look.issues || look.wrongAtEdges,
  design: (look) => look.byDesign,
  polyfill: (look) => look.polyfilled,
  exempt: (look) => look.source === "exemption",
  partial: (look) => look.partial,
  disagrees: (look) => look.disagrees,
};

// A transform in the search comes before the one in the menu.
const chosenTransform = () => query.transform?.found ?? transformNamed(view.transform);
const showsAllRows = () => Boolean(view.rows || query.matchers.length);

function readAddress() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const key of Object.keys(view)) {
    const value = parameters.get(key) ?? "";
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

function passesFilters(operator, chosen) {
  const cells = chosen ? [operator.cells[chosen.column]] : operator.cells;
  const hasStatus = STATUSES[view.status] ?? (() => true);
  if (view.status === "yes" && !cells.every(hasStatus)) return false;
  return cells.some((look) => hasStatus(look) && (!view.cause || look.cause === view.cause));
}

function ordering(scores) {
  const key = view.sort.replace(/^-/, "");
  const transform = transformNamed(key);
  if (key === "name") return (operator) => operator.lower;
  if (key === "usage") return (operator) => operator.index;
  if (key === "gaps") return (operator) => -operator.cells.filter(STATUSES.no).length;
  if (transform) return (operator) => operator.cells[transform.column].rank;
  // By usage, but the best match for the search comes first, and a row with answers before a like one without.
  return (operator) => scores.get(operator) + (scores.get(operator) && operator.cells.every(STATUSES.unknown) ? 1.5 : 0);
}

function visibleOperators() {
  const chosen = chosenTransform();
  const score = (operator) => query.matchers.reduce((sum, match) => sum + match(operator, chosen?.column), 0);
  const scores = new Map((showsAllRows() ? operators : selection).map((operator) => [operator, score(operator)]));
  const key = ordering(scores);
  const direction = view.sort.startsWith("-") ? -1 : 1;
  return [...scores.keys()]
    .filter((operator) => scores.get(operator) < NO_MATCH && passesFilters(operator, chosen))
    .sort((one, other) => direction * ((key(one) > key(other)) - (key(one) < key(other))));
}
