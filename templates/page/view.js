// The view: search, filters, sorting and the open cell. It lives in the address, so that a link restores it.

const CONTROLS = { q: "search", transform: "transform", status: "status", cause: "cause", sort: "sort" };
const view = { q: "", transform: "", status: "", cause: "", sort: "", op: "", under: "" };

const STATUSES = {
  no: (look) => look.support === "no",
  unknown: (look) => look.support === "unknown",
  lacking: (look) => look.support !== "yes",
  yes: (look) => look.support === "yes",
  exempt: (look) => look.source === "exemption",
  partial: (look) => look.partial,
  disagrees: (look) => look.disagrees,
};

function readAddress() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const key of Object.keys(view)) {
    const value = parameters.get(key) ?? "";
    const options = key in CONTROLS && byId(CONTROLS[key]).options;
    view[key] = !options || [...options].some((option) => option.value === value) ? value : "";
  }
}

function writeAddress() {
  const query = new URLSearchParams(Object.entries(view).filter(([, value]) => value)).toString();
  try {
    history.replaceState(null, "", location.href.split("#")[0] + (query && `#${query}`));
  } catch {
    // A sandboxed frame may not change its address. The page works without.
  }
}

// `torch.cat`, `Tensor.cat` and `F.gelu` find their rows.
function searchWords() {
  return view.q
    .toLowerCase()
    .split(/[\s,]+/)
    .map((word) => word.replace(/^(torch\.)?(tensor\.)?(?=.)/, "").replace(/^f\./, "nn.functional."))
    .filter(Boolean);
}

function matches(operator, words) {
  const chosen = transformNamed(view.transform);
  const [cells, kernels] = [operator.cells, operator.kernels].map((row) => (chosen ? [row[chosen.column]] : row));
  const found = (word) => [operator.searchText, ...kernels].some((text) => text.includes(word));
  const hasStatus = STATUSES[view.status] ?? (() => true);
  if (view.status === "yes" && !cells.every(hasStatus)) return false;
  return words.every(found) && cells.some((look) => hasStatus(look) && (!view.cause || look.cause === view.cause));
}

function ordering(words) {
  const key = view.sort.replace(/^-/, "");
  const transform = transformNamed(key);
  if (key === "name") return (operator) => operator.searchText;
  if (key === "usage") return (operator) => operator.index;
  if (key === "gaps") return (operator) => -operator.cells.filter(STATUSES.no).length;
  if (transform) return (operator) => operator.cells[transform.column].rank;
  // By usage, but the very name that was typed comes first.
  return ({ searchText }) => (searchText === words[0] ? 0 : searchText.endsWith(`.${words[0]}`) ? 1 : 2);
}

function visibleOperators() {
  const words = searchWords();
  const key = ordering(words);
  const direction = view.sort.startsWith("-") ? -1 : 1;
  return operators
    .filter((operator) => matches(operator, words))
    .sort((one, other) => direction * ((key(one) > key(other)) - (key(one) < key(other))));
}
