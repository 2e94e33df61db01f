// The weights as tasks/attention/page.py packs them, the masks, and the colours that stand for each source.

const MEAN = -1; // in place of a head's number
const byId = (id) => document.getElementById(id);

async function inflated(text) {
  const packed = atob(text), bytes = new Uint8Array(packed.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = packed.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  const reader = stream.getReader(), chunks = [];
  for (let read = await reader.read(); !read.done; read = await reader.read()) chunks.push(read.value);
  const whole = new Uint8Array(chunks.reduce((sum, chunk) => sum + chunk.length, 0));
  chunks.reduce((at, chunk) => (whole.set(chunk, at), at + chunk.length), 0);
  return whole;
}

async function words(text) {
  const bytes = await inflated(text), found = new Uint16Array(bytes.length / 2);
  for (let i = 0; i < found.length; i++) found[i] = bytes[i] | (bytes[found.length + i] << 8);
  return found;
}

/** One layer, unpacked. Only the one on show is held. */
class Weights {
  static async of(layer) {
    const selections = layer.sources.map((source) => source.count && inflated(DATA.selections[source.selection]));
    return new Weights(layer, await words(layer.rows), await Promise.all(selections));
  }

  constructor(layer, numbers, selections) {
    const size = layer.heads * layer.queries * layer.kept;
    Object.assign(this, { layer, selections, steps: numbers, values: numbers.subarray(size), totals: numbers.subarray(2 * size) });
    this.queries = layer.group === "encoder" ? DATA.sequence : DATA.target ?? DATA.sequence;
    this.keys = layer.group === "cross" ? DATA.sequence : this.queries;
    this.isWhole = layer.kept === layer.sources.reduce((sum, source) => sum + source.columns, 0);
  }

  heads(head) {
    return head === MEAN ? [0, this.layer.heads] : [head, head + 1];
  }

  /** Calls visit(source's index, token, weight) for what a query reads. A token may come more than once. */
  each(head, query, visit) {
    const { kept, queries, sources } = this.layer, [first, stop] = this.heads(head);
    for (let h = first; h < stop; h++) {
      for (let at = (h * queries + query) * kept, end = at + kept, column = 0, index = 0; at < end; at++) {
        column += this.steps[at];
        while (column >= sources[index].columns) column -= sources[index++].columns;
        const { ratio, kind } = sources[index], weight = (this.values[at] / DATA.levels) ** 2 / (stop - first) / ratio;
        if (weight && kind !== "sink") for (let i = 0; i < ratio; i++) visit(index, column * ratio + i, weight);
      }
    }
  }

  /** For each source, a query's weight on each token. */
  row(head, query) {
    const parts = this.layer.sources.map(() => new Float32Array(this.layer.keys));
    this.each(head, query, (index, token, weight) => (parts[index][token] += weight));
    return parts;
  }

  /** Each source's whole share, with the weights that the page does not hold. */
  shares(head, query) {
    const { queries, sources } = this.layer, [first, stop] = this.heads(head);
    return sources.map((_, index) => {
      let sum = 0;
      for (let h = first; h < stop; h++) sum += (this.totals[(h * queries + query) * sources.length + index] / DATA.levels) ** 2;
      return sum / (stop - first);
    });
  }

  sees(head, index, query, token) {
    const { kind, behind, ahead, ratio, columns, heads } = this.layer.sources[index], column = Math.floor(token / ratio);
    if (kind === "sink" || column >= columns || (heads && head !== MEAN && !heads.includes(head))) return false;
    const bit = query * columns + column, selection = this.selections[index];
    if (selection) return Boolean((selection[bit >> 3] >> (bit & 7)) & 1);
    return (behind === null || token >= query - behind) && (ahead === null || (column + 1) * ratio - 1 <= query + ahead);
  }
}

const palette = {};

function readPalette() {
  const style = getComputedStyle(document.documentElement);
  const names = { card: "card", wash: "wash", ink: "ink", muted: "muted", line: "line", sink: "muted", replayed: "series-4" };
  Object.assign(names, { bidirectional: "series-1", causal: "series-1", window: "series-1", global: "series-2", cross: "series-2" });
  for (const [name, variable] of Object.entries(names)) {
    const hex = style.getPropertyValue(`--${variable}`).trim();
    palette[name] = [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
  }
}

const rgb = (colour, alpha = 1) => `rgb(${colour.join(" ")} / ${alpha})`;

/** The sources' colours, mixed by their weights. */
function mixed(sources, weights, total) {
  return [0, 1, 2].map((channel) => sources.reduce((sum, { kind }, i) => sum + (palette[kind][channel] * weights[i]) / total, 0));
}

/** The square root lets small weights show. `full` is the weight that gets the whole colour. */
const strength = (weight, full = 1) => Math.min(1, Math.sqrt(weight / full));

function paint(pixels, at, sources, weights, full = 1) {
  const ground = palette.card;
  let total = 0;
  for (const weight of weights) total += weight;
  const colour = total ? mixed(sources, weights, total) : ground, alpha = strength(total, full);
  for (let channel = 0; channel < 3; channel++) pixels[4 * at + channel] = ground[channel] + (colour[channel] - ground[channel]) * alpha;
  pixels[4 * at + 3] = 255;
}

/** A token on one line, with its white space visible if it has nothing else. */
const label = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥").trim() || "␣";
const percent = (weight) => `${(100 * weight).toFixed(DATA.levels > 255 || weight < 0.1 ? 1 : 0)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Children that are strings become text, never markup. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
