// The report's behaviour. Text from the trace enters the page through text nodes only.
"use strict";

const ROW = 20, LEFT = 40, TOP = 22, FIGURE = 62, FAVOURITES = 9;
const byId = (id) => document.getElementById(id);
const { model, tokens, pieces, promptLength, layers } = JSON.parse(byId("data").textContent);
const bytes = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer;
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const quoted = (position) => (pieces[position] ? JSON.stringify(pieces[position]) : `[${tokens[position]}]`);
const clamp = (value, count) => Math.max(0, Math.min(value, count - 1));

for (const layer of layers) {
  layer.experts = new Int32Array(bytes(layer.experts));
  layer.weights = new Float32Array(bytes(layer.weights));
}
const columns = largest(layers.map((layer) => layer.load.length));
const peak = largest(layers.map((layer) => largest(layer.load)));
const chosen = { position: 0, row: 0, expert: 0 };
let cellWidth = 0;

function add(parent, tag, attributes = {}, text = "") {
  const node = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function emptied(id) {
  byId(id).replaceChildren();
  return byId(id);
}

function picksOf(layer, position) {
  const picks = [];
  for (let at = position * layer.k; at < (position + 1) * layer.k && layer.experts[at] >= 0; at++)
    picks.push({ expert: layer.experts[at], weight: layer.weights[at] });
  return picks;
}

function drawText() {
  document.title = byId("title").textContent = `Routing in ${model}`;
  const generated = tokens.length - promptLength;
  const picks = sum(layers.map((layer) => sum(layer.load))) / tokens.length / layers.length;
  byId("summary").textContent = [
    counted(tokens.length, "token") + (generated ? `, the last ${generated} generated (in italics)` : ""),
    `${counted(layers.length, "layer")} with experts`,
    `${+picks.toFixed(2)} of ${columns} experts per token and layer`,
  ].join(" · ");
  pieces.forEach((piece, position) => {
    const span = add(byId("text"), "span", { title: `position ${position}, id ${tokens[position]}` }, piece);
    span.classList.toggle("generated", position >= promptLength);
    span.classList.toggle("empty", !piece);
    span.classList.toggle("breaks", piece.startsWith("\n"));
    span.onclick = () => chooseToken(position);
  });
}

function drawMap() {
  const map = emptied("map"), room = byId("map-scroll").clientWidth - LEFT - 2 * FIGURE - 40;
  cellWidth = Math.max(2, Math.min(room / columns, 90));
  const right = LEFT + columns * cellWidth, gap = cellWidth > 8 ? 1 : 0;
  const [kAt, entropyAt, reuseAt] = [right + 26, right + 36, right + 38 + FIGURE];
  map.setAttribute("width", reuseAt + FIGURE);
  map.setAttribute("height", TOP + layers.length * ROW + 2);
  const label = (x, y, text, anchor = "middle", kind = "") =>
    add(map, "text", { x, y, "text-anchor": anchor, class: kind }, text);
  const explained = (node, text) => add(node, "title", {}, text);

  label(0, TOP / 2, "layer", "start");
  const every = 2 ** Math.max(0, Math.ceil(Math.log2(26 / cellWidth)));
  for (let expert = 0; expert < columns; expert += every) label(LEFT + (expert + 0.5) * cellWidth, TOP / 2, expert);
  explained(label(kAt, TOP / 2, "k", "end"), "The most experts that a token runs");
  explained(label(entropyAt, TOP / 2, "entropy", "start"), "Of the load; the bar is full when it is even");
  explained(label(reuseAt, TOP / 2, "reuse", "start"), "The share of picks that the token before had made too");

  layers.forEach((layer, row) => {
    const y = TOP + row * ROW, middle = y + ROW / 2;
    label(LEFT - 10, middle, layer.index, "end");
    layer.load.forEach((load, expert) => {
      const box = { x: LEFT + expert * cellWidth, y, width: cellWidth - gap, height: ROW - 1 };
      add(map, "rect", { ...box, class: "cell", style: `--share:${load / (peak || 1)}`, "data-row": row, "data-expert": expert });
    });
    const figure = (x, share, text) => {
      add(map, "rect", { class: "bar", x, y: y + 2, width: (FIGURE - 4) * share, height: ROW - 5 });
      label(x + 3, middle, text, "start", "figure");
    };
    label(kAt, middle, layer.k, "end", "figure");
    figure(entropyAt, layer.entropy / (Math.log2(layer.load.length) || 1), `${layer.entropy.toFixed(1)} bits`);
    figure(reuseAt, layer.reuse, percent(layer.reuse));
  });
  add(map, "g", { id: "marks" });
  byId("ramp-end").textContent = `run by ${percent(peak / tokens.length)} of tokens`;
}

function drawMarks() {
  const marks = emptied("marks"), line = add(marks, "polyline"), points = [];
  layers.forEach((layer, row) => {
    const picks = picksOf(layer, chosen.position), cy = TOP + (row + 0.5) * ROW - 0.5;
    picks.forEach(({ expert, weight }, slot) => {
      const cx = LEFT + (expert + 0.5) * cellWidth - 0.5;
      add(marks, "circle", { cx, cy, r: Math.max(2, Math.min(6.5, cellWidth) * Math.sqrt(weight / (picks[0].weight || 1))) });
      if (slot === 0) points.push(`${cx},${cy}`);
    });
  });
  line.setAttribute("points", points.join(" "));
  add(marks, "rect", { x: LEFT + chosen.expert * cellWidth - 0.5, y: TOP + chosen.row * ROW - 0.5, width: cellWidth, height: ROW });
}

function drawPath() {
  const path = emptied("path"), { position } = chosen;
  byId("path-title").textContent = `Path of token ${position}, ${quoted(position)}`;
  layers.forEach((layer, row) => {
    const line = add(path, "div"), picks = picksOf(layer, position), total = sum(picks.map((pick) => pick.weight));
    const before = position ? picksOf(layer, position - 1).map((pick) => pick.expert) : [];
    add(line, "b", {}, layer.index);
    if (!picks.length) add(line, "span", {}, "no experts");
    for (const { expert, weight } of picks) {
      const title = `expert ${expert}, weight ${weight.toFixed(3)}`;
      const button = add(line, "button", { title, "aria-label": title, style: `flex:${total ? (100 * weight) / total : 1} 1 0` });
      add(button, "span", {}, expert);
      button.classList.toggle("again", before.includes(expert));
      button.classList.toggle("chosen", row === chosen.row && expert === chosen.expert);
      button.onclick = () => chooseExpert(row, expert);
    }
  });
}

function drawExpert() {
  const layer = layers[chosen.row], { expert } = chosen, kinds = new Map();
  const picks = tokens.map((_, position) => picksOf(layer, position).find((pick) => pick.expert === expert));
  const heaviest = largest(picks.map((pick) => pick?.weight ?? 0)) || 1;
  [...byId("text").children].forEach((span, position) => {
    const pick = picks[position], id = tokens[position];
    span.style.setProperty("--share", (pick?.weight ?? 0) / heaviest);
    if (!kinds.has(id)) kinds.set(id, { seen: 0, sent: 0, weight: 0, position: null });
    const kind = kinds.get(id);
    kind.seen++;
    if (!pick) return;
    kind.sent++;
    kind.weight += pick.weight;
    kind.position ??= position;
  });
  // Weight per occurrence, as if there were one more that went elsewhere: a habit then outranks a single chance.
  const favour = (kind) => kind.weight / (kind.seen + 1);
  const favourites = [...kinds.values()].filter((kind) => kind.sent).sort((a, b) => favour(b) - favour(a));

  const name = `expert ${expert} of layer ${layer.index}`, even = sum(layer.load) / layer.load.length;
  byId("expert-title").textContent = `E${name.slice(1)}`;
  byId("text-hint").textContent = `Shading is the weight of ${name}.`;
  byId("expert-summary").textContent = layer.load[expert]
    ? `Ran for ${layer.load[expert].toLocaleString("en")} of ${counted(tokens.length, "token")}, ${(layer.load[expert] / even).toFixed(1)} times an even share.`
    : "No token ran this expert.";
  const table = emptied("favourites");
  for (const { position, sent, seen, weight } of favourites.slice(0, FAVOURITES)) {
    const row = add(table, "tr");
    add(add(row, "td"), "button", { class: "token" }, quoted(position)).onclick = () => chooseToken(position);
    add(row, "td", {}, `${sent} of ${seen}`);
    add(row, "td", {}, (weight / sent).toFixed(3));
  }
}

function chooseToken(position) {
  const text = byId("text");
  text.children[chosen.position].classList.remove("chosen");
  chosen.position = clamp(position, tokens.length);
  const span = text.children[chosen.position];
  span.classList.add("chosen");
  // Scroll the text alone: the page stays where the reader left it.
  const box = text.getBoundingClientRect(), { top, bottom } = span.getBoundingClientRect();
  if (top < box.top || bottom > box.bottom) text.scrollTop += top - box.top - box.height / 2;
  drawPath();
  drawMarks();
}

function chooseExpert(row, expert) {
  chosen.row = clamp(row, layers.length);
  chosen.expert = clamp(expert, layers[chosen.row].load.length);
  drawExpert();
  drawPath();
  drawMarks();
}

byId("map").onclick = ({ target: { dataset } }) => {
  if (dataset.row) chooseExpert(+dataset.row, +dataset.expert);
};
byId("map").onpointerover = ({ target: { dataset } }) => {
  const layer = layers[dataset.row];
  byId("hover").textContent = layer ? `layer ${layer.index}, expert ${dataset.expert}: ${counted(layer.load[dataset.expert], "token")}` : "";
};
document.onkeydown = (event) => {
  const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
  if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.target === byId("map")) chooseExpert(chosen.row + move[0], chosen.expert + move[1]);
  else if (move[1]) chooseToken(chosen.position + move[1]);
  else return;
  event.preventDefault();
};
window.onresize = () => {
  drawMap();
  drawMarks();
};

drawText();
drawMap();
chooseToken(0);
chooseExpert(0, layers[0].load.indexOf(largest(layers[0].load)));
