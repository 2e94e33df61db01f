// Whatever comes from the user or the server is put into the page as text, never as markup.
const $ = (id) => document.getElementById(id);
const state = { key: "", model: null, task: "", messages: [], running: null };

function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function styled(node, name, value) {
  node.style.setProperty(name, value);
  return node;
}

const prose = (...children) => make("p", { className: "prose" }, ...children);
const note = (text) => make("p", { className: "muted small" }, text);
const lines = (text) => text.split("\n").filter((line) => line.trim());
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function bars(rows) {
  const bar = (share) => styled(make("div", { className: "bar" }), "--share", percent(Math.max(0, Math.min(1, share))));
  const cells = rows.flatMap(([name, share, figure]) => [make("span", {}, name), bar(share), make("span", {}, figure)]);
  return make("div", { className: "bars" }, ...cells);
}

function labelBars({ data: [{ labels }] }) {
  return [bars(labels.map(({ label, score }) => [label, score, score.toFixed(3)]))];
}

// Offsets count characters, where JavaScript's strings count halves of some.
function marked(text, spans, named) {
  const letters = Array.from(text), labels = [...new Set(spans.map((span) => span.label))], node = prose();
  let place = 0;
  for (const { start, end, label, score } of spans) {
    const mark = make("mark", { title: percent(score) }, letters.slice(start, end).join(""));
    if (named) styled(mark, "--tint", `var(--series-${1 + (labels.indexOf(label) % 6)})`).dataset.label = label;
    node.append(letters.slice(place, start).join(""), mark);
    place = end;
  }
  node.append(letters.slice(place).join(""));
  return node;
}

function cosine(first, second) {
  const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
  return dot(first, second) / Math.sqrt(dot(first, first) * dot(second, second));
}

const area = (name, label, value, rows = 3) => ({ name, label, value, rows });
const line = (name, label, value) => ({ name, label, value });
const short = (name, label, value, number) => ({ name, label, value, number, short: true });
const SAMPLING = [short("max_tokens", "Most tokens", 64, true), short("temperature", "Temperature", 0, true)];
const STREAMED = { stream: true, stream_options: { include_usage: true } };
const FERRY = "The ferry leaves the island at noon. It reaches Lisbon in the evening, where Maria Santos meets the train.";

// A task's fields are its request, unless `body` changes them. `show` draws a whole response, and `open` a stream.
const TASKS = {
  chat: {
    route: "chat/completions",
    fields: [area("message", "Message", "Name three rivers in Europe.", 2), { ...SAMPLING[0], value: 128 }, SAMPLING[1]],
    body: ({ message, ...options }) => ({
      messages: [...state.messages, { role: "user", content: message }], ...options, ...STREAMED,
    }),
    open({ messages }) {
      const reply = { role: "assistant", content: "" }, thought = make("span", { className: "muted" }), said = make("span");
      state.messages = [...messages, reply];
      $("talk").append(make("div", { className: "turn user" }, messages.at(-1).content));
      $("talk").append(make("div", { className: "turn assistant" }, thought, said));
      $("form").elements.message.value = "";
      $("clear").hidden = false;
      return ({ delta }) => {
        thought.append(delta.reasoning_content ?? "");
        said.textContent = reply.content += delta.content ?? "";
        $("talk").scrollTop = $("talk").scrollHeight;
      };
    },
  },
  generate: {
    route: "completions",
    fields: [area("prompt", "Prompt", "The ferry leaves the island at noon, and"), ...SAMPLING],
    body: (values) => ({ ...values, ...STREAMED }),
    open({ prompt }) {
      const continues = state.model.architecture !== "encoder-decoder";
      const text = prose(make("span", { className: "muted" }, continues ? prompt : ""));
      showResult([text]);
      return (choice) => text.append(choice.text);
    },
  },
  translate: {
    route: "translate",
    fields: [area("input", "Text", "The house is wonderful."), short("source", "From", "en"), short("target", "To", "de")],
    show: ({ data: [{ text }] }) => [prose(text)],
  },
  summarize: {
    route: "summarize",
    fields: [area("input", "Text", FERRY, 7), short("max_tokens", "Most tokens", "", true)],
    show: ({ data: [{ text }] }) => [prose(text)],
  },
  answer: {
    route: "answer",
    fields: [line("question", "Question", "When does the ferry leave?"), area("context", "Context", FERRY, 5)],
    show({ data: [{ spans }] }, { context }) {
      const quoted = spans.filter((span) => span.start !== null);
      const found = bars(spans.map(({ text, score }) => [text, score, score.toFixed(3)]));
      return spans.length ? [found, marked(context, quoted, false)] : [note("No answer was found.")];
    },
  },
  rerank: {
    route: "rerank",
    fields: [
      line("query", "Query", "how long do bees live"),
      area("documents", "Documents, one on each line", "Honey keeps for years.\nA worker bee lives about six weeks.", 5),
    ],
    body: ({ query, documents }) => ({ query, documents: lines(documents) }),
    show({ results, scale }) {
      const share = (score) => (scale === "logit" ? 1 / (1 + Math.exp(-score)) : score);
      const rows = results.map((each) => [each.document.text, share(each.relevance_score), each.relevance_score.toFixed(3)]);
      return [bars(rows), note(`Each score is a ${scale}.`)];
    },
  },
  classify: {
    route: "classify",
    fields: [
      area("input", "Text", "The film was not bad at all."),
      { ...line("labels", "Labels, with commas between them", "cinema, travel, sport"), when: entails },
    ],
    body: ({ input, labels }) => ({ input, labels: labels?.split(",").map((label) => label.trim()) }),
    show: labelBars,
  },
  tag: {
    route: "tag",
    fields: [area("input", "Text", FERRY, 4)],
    show: ({ data: [{ spans }] }, { input }) => [marked(input, spans, true), note(`Spans found: ${spans.length}.`)],
  },
  fill: {
    route: "fill",
    fields: [area("input", "Text, with one mask token", (model) => `The ferry leaves the ${model.mask_token} at noon.`)],
    show: labelBars,
  },
  embed: {
    route: "embeddings",
    fields: [area("input", "Texts, one on each line", "Tea is ready.\nThe kettle has boiled.\nThe train is late.", 4)],
    body: ({ input }) => ({ input: lines(input) }),
    show({ data }, { input }) {
      const [first] = data, likeness = data.map(({ embedding }) => cosine(first.embedding, embedding));
      const start = first.embedding.slice(0, 4).map((value) => value.toFixed(4)).join(", ");
      return [
        bars(input.map((text, index) => [text, likeness[index], likeness[index].toFixed(3)])),
        note(`Cosine similarity to the first text, whose ${first.embedding.length} values begin ${start}, …`),
      ];
    },
  },
  score: {
    route: "score",
    fields: [line("given", "Given, which is read but not scored", "The capital of France is"), area("input", "Text", " Paris.")],
    show: ({ data: [{ logprobs, perplexity }] }) => [
      prose(`Perplexity ${perplexity?.toFixed(2) ?? "is infinite"}`),
      note(`Log-probability of each token: ${logprobs.map((value) => value?.toFixed(2)).join(", ")}`),
    ],
  },
};

function entails(model) {
  return model.labels.some((label) => label.toLowerCase().startsWith("entail"));
}

async function call(route, options = {}) {
  const headers = { "Content-Type": "application/json", ...(state.key && { Authorization: `Bearer ${state.key}` }) };
  const response = await fetch(`v1/${route}`, { headers, ...options });
  if (response.ok) return response;
  const message = await response.json().then(({ error }) => error.message, () => `The server answered ${response.status}.`);
  throw Object.assign(new Error(message), { status: response.status });
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const blocks = (rest + piece.value).split("\n\n");
    rest = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function say(id, text) {
  Object.assign($(id), { textContent: text, hidden: !text });
}

function showResult(nodes) {
  $("result").replaceChildren(...nodes);
  $("result").hidden = !nodes.length;
}

function showRequest(route, body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = state.key ? [`-H "Authorization: Bearer $FOURFOLD_API_KEY"`] : [];
  const words = [`curl ${quoted(new URL(`v1/${route}`, location).href)}`, ...key, "-H 'Content-Type: application/json'"];
  $("curl").textContent = [...words, `-d ${quoted(JSON.stringify(body))}`].join(" \\\n  ");
  $("request").hidden = false;
}

function values() {
  const given = [...$("fields").querySelectorAll("input, textarea")].filter((box) => box.value || box.rows);
  return Object.fromEntries(given.map((box) => [box.name, box.type === "number" ? box.valueAsNumber : box.value]));
}

async function run() {
  if (state.running) return;
  const task = TASKS[state.task], running = new AbortController(), began = performance.now();
  const body = { model: state.model.id, ...(task.body ?? ((same) => same))(values()) };
  const elapsed = () => `${Math.round(performance.now() - began).toLocaleString("en")} ms`;
  setRunning(running);
  say("error", "");
  say("timing", "Running…");
  showRequest(task.route, body);
  try {
    const response = await call(task.route, { method: "POST", body: JSON.stringify(body), signal: running.signal });
    let usage, first, cut;
    if (task.open) {
      const add = task.open(body);
      for await (const event of eventsOf(response)) {
        first ??= elapsed();
        usage = event.usage;
        event.choices.forEach(add);
        cut ||= event.choices[0]?.finish_reason === "length";
      }
    } else {
      const result = await response.json();
      showResult(task.show(result, body));
      usage = result.usage;
      cut = result.data?.[0].finish_reason === "length";
    }
    const { prompt_tokens: read, completion_tokens: written, prompt_tokens_details: details } = usage;
    const cached = details?.cached_tokens ? ` (${details.cached_tokens} cached)` : "";
    const out = written && `${written} out${cut ? " (the limit)" : ""}`;
    const figures = [`${read} tokens in${cached}`, out, first && `first after ${first}`, elapsed()];
    say("timing", figures.filter(Boolean).join(" · "));
  } catch (error) {
    if (state.running !== running) return; // another task was chosen
    say("timing", running.signal.aborted ? "Stopped" : "");
    if (!running.signal.aborted) say("error", error.message);
  } finally {
    if (state.running === running) setRunning(null);
  }
}

function setRunning(running) {
  state.running = running;
  $("run").disabled = Boolean(running);
  $("stop").hidden = !running;
}

function press(group, name) {
  for (const button of $(group).children) button.setAttribute("aria-pressed", button.value === name);
}

function field({ name, label, value, rows, number, short }) {
  const box = rows ? make("textarea", { rows }) : make("input", number ? { type: "number", min: 0, step: "any" } : {});
  Object.assign(box, { name, value: typeof value === "function" ? value(state.model) : value });
  return make("label", { className: short ? "short" : "" }, make("span", {}, label), box);
}

function clear() {
  state.running?.abort();
  setRunning(null);
  state.messages = [];
  $("talk").replaceChildren();
  $("clear").hidden = $("request").hidden = true;
  showResult([]);
  say("error", "");
  say("timing", "");
}

function chooseTask(name) {
  clear();
  state.task = name;
  press("tasks", name);
  $("run").textContent = name === "chat" ? "Send" : "Run";
  $("fields").replaceChildren(...TASKS[name].fields.filter(({ when }) => !when || when(state.model)).map(field));
}

function chooseModel(model) {
  state.model = model;
  press("models", model.id);
  const button = (name) => make("button", { type: "button", value: name, onclick: () => chooseTask(name) }, name);
  $("tasks").replaceChildren(...model.tasks.map(button));
  chooseTask(model.tasks[0]);
}

async function connect() {
  try {
    const { data } = await (await call("models")).json();
    const button = (model) => {
      const facts = [model.parent ? `adapter of ${model.parent}` : model.architecture, model.precision].join(" · ");
      const parts = [make("b", {}, model.id), make("span", { className: "muted small" }, facts)];
      return make("button", { type: "button", value: model.id, onclick: () => chooseModel(model) }, ...parts);
    };
    $("models").replaceChildren(...data.map(button));
    chooseModel(data[0]);
    say("trouble", "");
    $("lock").hidden = true;
    $("bench").hidden = false;
  } catch (error) {
    const locked = error.status === 401;
    say("trouble", locked ? state.key && "That key is wrong." : error.message);
    if (locked) $("lock").hidden = false;
    $("key").select();
  }
}

$("lock").onsubmit = (event) => {
  event.preventDefault();
  state.key = $("key").value.trim();
  connect();
};
$("form").onsubmit = (event) => {
  event.preventDefault();
  run();
};
$("form").onkeydown = (event) => {
  const sends = event.ctrlKey || event.metaKey || (event.target.name === "message" && !event.shiftKey);
  if (event.key !== "Enter" || event.isComposing || !sends) return;
  event.preventDefault();
  run();
};
$("stop").onclick = () => state.running?.abort();
$("clear").onclick = clear;
connect();
