// The controls, the text, the lists beside the matrix, and the overview of every head.

const STEP_MILLISECONDS = 600;
const GROUPS = { encoder: "Encoder", decoder: "Decoder", cross: "Cross-attention" };
const groups = Object.keys(GROUPS).filter((group) => DATA.layers.some((layer) => layer.group === group));
const state = { layer: null, head: MEAN, masks: false, full: 1, positions: new Map(), weights: null, timer: null };
const lines = new Map(); // for the sequence and the target, their elements
const thumbnails = new Map(); // for each layer, a canvas for the mean and then one for each head
const matrix = new Matrix(byId("matrix"), { onPoint: describeCell, onPick: (query) => (pause(), goTo(query)) });

const position = () => state.positions.get(state.weights.queries);
const firstStep = () => (DATA.target || !DATA.written.length ? 0 : DATA.prompt - 1);
const bold = (text) => element("b", {}, label(text));

async function choose(layer, head = state.head) {
  Object.assign(state, { layer, head: head < layer.heads ? head : MEAN });
  document.body.setAttribute("aria-busy", "true");
  const weights = state.weights?.layer === layer ? state.weights : await Weights.of(layer);
  if (state.layer !== layer) return; // another was chosen meanwhile
  state.weights = weights;
  byId("layer").value = DATA.layers.indexOf(layer);
  byId("head").replaceChildren(new Option("mean", MEAN), ...Array.from({ length: layer.heads }, (_, h) => new Option(h, h)));
  byId("head").value = state.head;
  byId("position").max = layer.queries - 1;
  for (const chosen of document.querySelectorAll(".chosen")) chosen.classList.remove("chosen");
  thumbnails.get(layer)[state.head + 1].classList.add("chosen");
  reveal(byId("overview"), thumbnails.get(layer)[state.head + 1]);
  layer.replayLabel?.classList.add("chosen");
  describeRule(layer);
  render();
  document.body.setAttribute("aria-busy", "false");
}

function goTo(query) {
  state.positions.set(state.weights.queries, Math.max(0, Math.min(query, state.weights.layer.queries - 1)));
  render();
  revealToken(state.weights.queries, position());
}

/** Scrolls the box alone, and never the page or the notebook around it. */
function reveal(box, { offsetTop: top, offsetHeight: height }) {
  if (top < box.scrollTop || top + height > box.scrollTop + box.clientHeight) box.scrollTop = top - box.clientHeight / 2;
}

const revealToken = (tokens, token) => reveal(lines.get(tokens).box, lines.get(tokens).spans[token]);

function render() {
  const { weights, head } = state, { sources } = weights.layer, query = position(), parts = weights.row(head, query);
  const totals = parts[0].map((_, token) => parts.reduce((sum, part) => sum + part[token], 0));
  const at = (token) => parts.map((part) => part[token]);
  byId("position").value = query;
  byId("step").replaceChildren(...describeStep(query));
  for (const [tokens, { spans }] of lines) {
    spans.forEach((span, token) => {
      const read = tokens === weights.keys, weight = read ? totals[token] : 0, replayed = weights.layer.replayed;
      const unseen = read ? !sources.some((_, i) => weights.sees(head, i, query, token)) : tokens !== weights.queries || token > query;
      const classes = [
        tokens === weights.queries && token === query && "query",
        unseen && "masked",
        strength(weight, state.full) > 0.72 && "strong",
        !DATA.target && token >= DATA.prompt && "written",
        replayed !== null && token >= replayed && token < DATA.prompt && "replayed",
      ];
      const [name, colour] = [classes.filter(Boolean).join(" "), weight ? rgb(mixed(sources, at(token), weight), strength(weight, state.full)) : ""];
      if (span.className !== name) span.className = name;
      if (colour || span.style.background) span.style.background = colour;
    });
  }
  const strongest = [...totals.keys()].filter((token) => totals[token] >= 0.0005).sort((a, b) => totals[b] - totals[a]).slice(0, 8);
  const named = (token) => [element("bdi", { onclick: () => revealToken(weights.keys, token) }, label(weights.keys[token])), element("small", {}, ` ${token}`)];
  byId("strongest").replaceChildren(...strongest.flatMap((token) => bar(named(token), sources, at(token))));
  const shares = weights.shares(head, query);
  byId("share-part").hidden = sources.length < 2;
  byId("shares").replaceChildren(...sources.flatMap((source, i) => bar([source.kind], [source], [shares[i]])));
  const missing = sources.reduce((sum, { kind }, i) => sum + (kind === "sink" ? 0 : shares[i]), 0) - totals.reduce((a, b) => a + b);
  byId("kept").textContent = weights.isWhole ? "" :
    `The page holds the ${counted(weights.layer.kept, "strongest weight")} of each head's row. ` +
    `In this row the others add up to ${percent(Math.max(0, missing))}.`;
  matrix.show(weights, query, state);
  byId("full").textContent = `${Number((100 * state.full).toPrecision(2))}%`;
  describeCell(null);
}

function bar(name, sources, weights) {
  const pieces = sources.map(({ kind }, i) => element("i", { style: `width:${100 * weights[i]}%;background:${rgb(palette[kind])}` }));
  return [element("span", {}, ...name), element("div", {}, ...pieces), element("output", {}, percent(weights.reduce((a, b) => a + b)))];
}

function describeStep(query) {
  const { queries, layer } = state.weights, opening = [bold(queries[query]), ` at position ${query}`];
  const step = DATA.target && layer.group === "encoder" ? -1 : query - firstStep();
  if (step < 0 || step >= DATA.written.length) return [...opening, " reads the shaded tokens. Click another, or step with ← and →."];
  return [`Step ${step + 1} of ${DATA.written.length}: `, ...opening, " reads the shaded tokens, and next comes ", bold(DATA.written[step])];
}

function describeCell(cell) {
  if (!state.weights) return;
  const { weights } = state, { sources, queries, keys } = weights.layer;
  byId("zoom").hidden = Math.max(queries, keys) <= 2 * FEWEST_SHOWN;
  if (!cell) {
    const aligns = weights.layer.group === "cross" && DATA.written.length;
    const rows = aligns ? "Each row reads the source to write the token named." : "Each row's token reads the columns.";
    const help = byId("zoom").hidden ? "" : " Double-click to zoom, and drag to move.";
    return byId("cell").replaceChildren(`${rows} Hatched cells are masked.${help}`);
  }
  const parts = weights.row(state.head, cell.query);
  const found = sources.flatMap(({ kind }, i) => {
    const weight = parts[i][cell.token] || weights.isWhole ? percent(parts[i][cell.token]) : "not among the strongest";
    return weights.sees(state.head, i, cell.query, cell.token) ? [sources.length > 1 ? `${weight} (${kind})` : weight] : [];
  });
  const [reader, read] = [bold(weights.queries[cell.query]), bold(weights.keys[cell.token])];
  byId("cell").replaceChildren(reader, ` ${cell.query} → `, read, ` ${cell.token}: `, element("b", {}, found.join(" + ") || "masked"));
}

function describeRule(layer) {
  const rule = ({ kind, behind, ahead, origin, ratio, count, heads }) => {
    const reach = {
      bidirectional: "every token, before and after",
      causal: "itself and every earlier token",
      window: `itself and the ${counted(behind ?? 0, "token")} before${ahead ? `, and the ${ahead} after` : ""}`,
      global: count ? `up to ${count} entries chosen from the past` : ahead < 0 ? "every token before the window" : "every token so far",
      cross: "the whole source",
      sink: "a learned score with no token, which takes the weight that a head has no use for",
    }[kind];
    const clauses = [reach, ratio > 1 && `each standing for ${ratio} tokens`, origin && `with keys from ${origin}`];
    return `${clauses.filter(Boolean).join(", ")}.${heads?.length < layer.heads ? ` Heads that read it: ${heads.join(", ")}.` : ""}`;
  };
  const line = (source) => [element("i", { style: `background:${rgb(palette[source.kind])}` }), element("b", {}, source.kind), `: ${rule(source)}`];
  byId("rule").replaceChildren(...layer.sources.map((source) => element("p", {}, ...line(source))));
}

function pause() {
  clearInterval(state.timer);
  state.timer = null;
  byId("play").textContent = "Play";
}

function play() {
  const last = () => position() === state.weights.layer.queries - 1;
  if (last()) goTo(firstStep());
  byId("play").textContent = "Pause";
  state.timer = setInterval(() => (goTo(position() + 1), last() && pause()), STEP_MILLISECONDS);
}

/** In an encoder-decoder, a token that this layer does not run on leads to the nearest layer that does. */
async function pick(tokens, token) {
  pause();
  if (tokens !== state.weights.queries) {
    const distance = (layer) => Math.abs(layer.number - state.layer.number);
    const others = DATA.layers.filter((layer) => layer.group === (tokens === DATA.target ? "cross" : "encoder"));
    if (!others.length) return;
    await choose(others.sort((a, b) => distance(a) - distance(b))[0]);
  }
  goTo(token);
}

function buildText(id, tokens, start) {
  byId(`${id}-line`).hidden = !tokens;
  byId(`${id}-line`).firstChild.hidden = !DATA.target;
  if (!tokens) return;
  const spans = tokens.map((text, token) => {
    const space = /^ \S/.test(text) ? " " : "", shown = text.slice(space.length).replaceAll("\n", "↵\n");
    const span = element("span", { onclick: () => pick(tokens, token) }, shown);
    byId(id).append(token ? space : "", span);
    return span;
  });
  byId(id).classList.toggle("long", tokens.length > 120);
  lines.set(tokens, { box: byId(id), spans });
  state.positions.set(tokens, start);
}

function buildOverview() {
  const across = Math.max(5, Math.min(17, Math.max(...DATA.layers.map((layer) => layer.heads)) + 1));
  const strip = (name, cells) =>
    element("div", { className: "strip" }, element("span", {}, name), element("div", { style: `grid-template-columns:repeat(${across},minmax(0,1fr))` }, ...cells));
  for (const group of groups) {
    const layers = DATA.layers.filter((layer) => layer.group === group), heads = (layer) => Array.from({ length: layer.heads + 1 }, (_, i) => i - 1);
    const names = heads(layers[0]).slice(0, across).map((head) => element("span", {}, head === MEAN ? "all" : `${head}`));
    byId("overview").append(element("h3", {}, `${GROUPS[group]}: layers by heads`), strip("", names));
    byId("layer").append(...layers.map((layer) => new Option(`${group} ${layer.number}`, DATA.layers.indexOf(layer))));
    for (const layer of layers) {
      const { width, height } = layer.thumbnail, title = (head) => `${group} ${layer.number}, ${head === MEAN ? "mean" : `head ${head}`}`;
      thumbnails.set(layer, heads(layer).map((head) => element("canvas", { width, height, title: title(head), onclick: () => choose(layer, head) })));
      byId("overview").append(strip(`${layer.number}`, thumbnails.get(layer)));
    }
  }
}

async function paintThumbnails(layer) {
  const { width, height } = layer.thumbnail, { sources, heads } = layer, cells = await words(layer.thumbnail.cells);
  const size = cells.length / heads, mean = new Float32Array(size);
  cells.forEach((value, at) => (mean[at % size] += (value / 255) ** 2 / heads));
  thumbnails.get(layer).forEach((canvas, index) => {
    const image = new ImageData(width, height), weight = (at) => (index ? (cells[(index - 1) * size + at] / 255) ** 2 : mean[at]);
    for (let at = 0; at < width * height; at++) {
      const first = Math.floor(at / width) * sources.length * width + (at % width);
      paint(image.data, at, sources, sources.map(({ kind }, i) => (kind === "sink" ? 0 : weight(first + i * width))));
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
  });
}

function buildReplay() {
  const layers = DATA.layers.filter((layer) => layer.replayed !== null);
  byId("replay").hidden = !layers.length;
  const work = layers.reduce((sum, layer) => sum + DATA.prompt - layer.replayed, 0) / (layers.length * DATA.prompt);
  byId("replay-note").textContent =
    `The encoder runs on all ${counted(DATA.prompt, "token")} of the prompt. With replay "${DATA.replay}", the decoder's layers run on ` +
    `${Math.round(100 * work)}% of them, which are underlined in the text and marked beside the matrix. ` +
    "For this page every layer ran on every token.";
  for (const layer of layers.reverse()) {
    const count = DATA.prompt - layer.replayed;
    layer.replayLabel = element("span", {}, `decoder ${layer.number}`);
    const run = element("div", {}, element("i", { style: `width:${(100 * count) / DATA.prompt}%` }));
    byId("pyramid").append(layer.replayLabel, run, element("span", {}, counted(count, "token")));
  }
}

function showMasks(masks) {
  state.masks = masks;
  byId("show-weights").ariaPressed = !masks;
  byId("show-mask").ariaPressed = masks;
  render();
}

async function start() {
  readPalette();
  const sizes = [counted(DATA.sequence.length, "token") + (DATA.target ? ` in the source and ${DATA.target.length} in the target` : "")];
  byId("about").textContent = [`Attention in ${/^e/.test(DATA.architecture) ? "an" : "a"} ${DATA.architecture.replace("causal-", "causal ")}`, ...sizes].join(" · ");
  const causal = DATA.architecture !== "encoder" && !DATA.target;
  buildText("sequence", DATA.sequence, causal ? DATA.prompt - 1 : 0);
  buildText("target", DATA.target, 0);
  byId("contrast").value = Math.log10(DATA.sequence.length / 40); // a longer text spreads its weights thinner
  state.full = 10 ** -byId("contrast").value;
  buildOverview();
  buildReplay();
  const shown = DATA.layers.filter((layer) => layer.group === groups.at(-1));
  await choose(shown[Math.floor((shown.length * 2) / 3)]);
  goTo(position());
  byId("layer").onchange = (event) => choose(DATA.layers[event.target.value]);
  byId("head").onchange = (event) => choose(state.layer, Number(event.target.value));
  byId("position").oninput = (event) => (pause(), goTo(Number(event.target.value)));
  byId("back").onclick = () => (pause(), goTo(position() - 1));
  byId("next").onclick = () => (pause(), goTo(position() + 1));
  byId("play").onclick = () => (state.timer ? pause() : play());
  byId("show-weights").onclick = () => showMasks(false);
  byId("show-mask").onclick = () => showMasks(true);
  byId("contrast").oninput = (event) => ((state.full = 10 ** -event.target.value), render());
  byId("zoom-in").onclick = () => matrix.zoom(2);
  byId("zoom-out").onclick = () => matrix.zoom(0.5);
  byId("zoom-all").onclick = () => matrix.move(0, 0, Infinity);
  addEventListener("keydown", (event) => {
    const button = { ArrowLeft: "back", ArrowRight: "next" }[event.key];
    if (button && !event.altKey && !event.metaKey && !event.target.closest?.("select, input")) byId(button).click();
  });
  addEventListener("resize", () => matrix.draw());
  const paintOverview = async () => {
    for (const layer of DATA.layers) await paintThumbnails(layer);
  };
  matchMedia("(prefers-color-scheme: dark)").onchange = () => (readPalette(), choose(state.layer), paintOverview());
  await paintOverview();
}

start();
