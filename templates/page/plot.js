// Support against cumulative usage: take operators from the most used down, and see how much of their usage works.

const plot = byId("plot");
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(plot.namespaceURI, tag), attributes, children);

const weighed = selection.filter((operator) => operator.share > 0 || !data.weighted);
const totalShare = weighed.reduce((sum, operator) => sum + operator.share, 0);
const weightOf = (operator) => (data.weighted ? operator.share / totalShare : 1 / weighed.length);
const reach = [];
for (const operator of weighed) reach.push((reach.at(-1) ?? 0) + weightOf(operator));

const curves = transforms
  .filter(({ selected }) => selected)
  .map((transform) => {
    let supported = 0;
    const values = weighed.map((operator, index) => {
      supported += weightOf(operator) * operator.working[transform.column];
      return supported / reach[index];
    });
    return { transform, values };
  });
plot.style.minHeight = `${curves.length * 15 + 60}px`;

let cursor = null;

function drawPlot() {
  const { width, height } = plot.getBoundingClientRect();
  if (!width || !weighed.length) return;
  const roomy = width > 420;
  const box = { left: 42, right: width - (roomy ? 140 : 90), top: 20, bottom: height - 36 };
  const lowest = curves.reduce((low, curve) => curve.values.reduce((a, b) => Math.min(a, b), low), 0.99);
  const step = [0.005, 0.01, 0.02, 0.05, 0.1, 0.25].find((size) => (1 - lowest) / size <= 5);
  const steps = Math.ceil((1 - lowest) / step - 1e-9);
  const x = (share) => box.left + share * (box.right - box.left);
  const y = (share) => box.top + ((1 - share) / (steps * step)) * (box.bottom - box.top);
  const at = cursor ?? weighed.length - 1;

  plot.replaceChildren(...axes(box, x, y, step, steps));
  if (cursor !== null) {
    plot.append(svg("path", { class: "cursor", d: `M${x(reach[at])} ${box.top}V${box.bottom}` }));
  }
  const labels = spread(
    curves.map((curve) => y(curve.values.at(-1))),
    box.top,
    box.bottom,
  );
  curves.forEach(({ transform, values }, index) => {
    const points = values.map((value, rank) => `L${x(reach[rank]).toFixed(1)} ${y(value).toFixed(1)}`);
    const dimmed = view.transform && view.transform !== transform.name;
    plot.append(
      svg(
        "g",
        { class: dimmed ? "curve dimmed" : "curve", "data-transform": transform.name },
        svg("path", { d: `M${box.left} ${y(values[0])}${points.join("")}` }),
        svg("path", { class: "leader", d: `M${box.right} ${y(values.at(-1))}L${box.right + 12} ${labels[index]}` }),
        svg("circle", { cx: x(reach[at]), cy: y(values[at]), r: 2.5 }),
        svg("text", { x: box.right + 15, y: labels[index] + 4 }, transform.label),
        roomy && svg("text", { x: width, y: labels[index] + 4, "text-anchor": "end" }, percent(values[at])),
      ),
    );
  });
  plot.onpointermove = plot.onpointerdown = (event) => {
    const share = (event.clientX - plot.getBoundingClientRect().left - box.left) / (box.right - box.left);
    moveCursor(share > 1 ? null : reach.findIndex((value) => value >= share - 1e-9));
  };
  byId("readout").textContent = readout();
}

function readout() {
  if (cursor === null) return "Taking operators from the most used down, the share of their usage that works.";
  const curve = curves.find(({ transform }) => transform.name === view.transform);
  const value = curve ? ` Under ${curve.transform.label}: ${percent(curve.values[cursor])}.` : "";
  return `The top ${count(cursor + 1)}, down to ${shortName(weighed[cursor].name)}: ${percent(reach[cursor] / reach.at(-1))} of usage.${value}`;
}

function* axes(box, x, y, step, steps) {
  for (let index = 0; index <= steps; index++) {
    const share = 1 - index * step;
    yield svg("path", { class: "grid", d: `M${box.left} ${y(share)}H${box.right}` });
    yield svg("text", { x: box.left - 6, y: y(share) + 4, "text-anchor": "end" }, `${+(share * 100).toFixed(1)}%`);
  }
  for (const share of box.right - box.left > 240 ? [0, 0.25, 0.5, 0.75, 1] : [0, 0.5, 1]) {
    yield svg("text", { x: x(share), y: box.bottom + 16, "text-anchor": "middle" }, `${share * 100}%`);
  }
  yield svg("text", { x: x(0.5), y: box.bottom + 32, "text-anchor": "middle" }, "cumulative usage");
  let taken = box.left - 20;
  for (const top of [10, 25, 50, 100, 250].filter((size) => size < weighed.length)) {
    const position = x(reach[top - 1]);
    if (position - taken < 46) continue;
    taken = position;
    yield svg("path", { class: "grid", d: `M${position} ${box.top - 4}V${box.bottom}` });
    yield svg("text", { x: position, y: box.top - 9, "text-anchor": "middle" }, `top ${top}`);
  }
}

// Moves labels apart, keeping their order.
function spread(wanted, top, bottom) {
  const gap = 15;
  const order = wanted.map((_, index) => index).sort((a, b) => wanted[a] - wanted[b]);
  const placed = [];
  let last = top - gap;
  order.forEach((index, rank) => {
    last = placed[index] = Math.min(Math.max(wanted[index], last + gap), bottom - (order.length - 1 - rank) * gap);
  });
  return placed;
}

function moveCursor(index) {
  const next = index === null ? null : Math.min(Math.max(index, 0), weighed.length - 1);
  if (next === cursor) return;
  cursor = next;
  drawPlot();
}

plot.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && moveCursor(null));
plot.addEventListener("blur", () => moveCursor(null));
plot.addEventListener("keydown", (event) => {
  const at = cursor ?? -1;
  const moves = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: weighed.length, Escape: null };
  if (!(event.key in moves)) return;
  event.preventDefault();
  moveCursor(moves[event.key]);
});
new ResizeObserver(drawPlot).observe(plot.parentElement);
