"""Each task's command: the texts it reads, its options, the method it calls, and how a result is shown."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from fourfold.cli.options import GENERATION, Option, count, json_object, token_ids
from fourfold.errors import Error, InputError

if TYPE_CHECKING:
    from fourfold.api import Model

Result = dict[str, Any]
Texts = dict[str, list[Any]]  # by role, one for each input


@dataclass(frozen=True)
class Role:
    """One of the texts that make an input. With `help`, it has the options --NAME and --NAME-column."""

    name: str
    columns: tuple[str, ...] = ()  # where it is looked for when no column is named; with none, it is optional
    help: str | None = None
    lists: bool = False  # whether a cell may hold a list: token ids, or messages


@dataclass(frozen=True)
class Task:
    name: str
    help: str
    call: Callable[..., list[Result]]  # (model, texts by role, **options)
    show: Callable[[Result, Model], str]
    fields: tuple[str, ...]  # all that a result may have
    options: tuple[Option, ...] = ()
    roles: tuple[Role, ...] = (Role("text", ("text",)),)
    batch_size: int = 512
    blocks: bool = False  # whether a result may take several lines, so that a blank line parts two


def _embed(model: Model, texts: Texts, **options: Any) -> list[Result]:
    return [{"embedding": vector} for vector in model.embed(texts["text"], **options)]


def _show_vector(result: Result, model: Model) -> str:
    vector = result["embedding"]
    if sys.stdout.isatty() and len(vector) > 6:
        return " ".join(f"{value:7.4f}" for value in vector[:6]) + f" ... ({len(vector)} values)"
    return " ".join(f"{value:.9g}" for value in vector.tolist())


def _best_first(found: list[Any], name: str) -> Result:
    """The best one's fields, which suit a table, and then the whole list."""
    every = [asdict(each) for each in found]
    return (every[0] if every else {}) | {name: every}


def _classify(model: Model, texts: Texts, labels: list[str] | None = None, **options: Any) -> list[Result]:
    if labels and len(labels) == 1:
        labels = [label.strip() for label in labels[0].split(",") if label.strip()]
    inputs = list(zip(texts["text"], texts["pair"], strict=True)) if "pair" in texts else texts["text"]
    return [_best_first(found, "labels") for found in model.classify(inputs, labels, **options)]


def _fill(model: Model, texts: Texts, **options: Any) -> list[Result]:
    return [_best_first(found, "labels") for found in model.fill(texts["text"], **options)]


def _show_labels(result: Result, model: Model) -> str:
    return "  ".join(f"{_one_line(each['label'])} {each['score']:.4f}" for each in result["labels"])


def _rerank(model: Model, texts: Texts, **options: Any) -> list[Result]:
    places: dict[str, list[int]] = {}
    for place, query in enumerate(texts["query"]):
        places.setdefault(query, []).append(place)
    scores: dict[int, float] = {}
    for query, group in places.items():
        try:
            ranking = model.rerank(query, [texts["document"][place] for place in group], **options)
        except Error as error:
            if error.index is not None:
                error.index = group[error.index]
            raise
        scores |= {group[ranked.index]: ranked.score for ranked in ranking}
    return [{"score": scores[place]} for place in sorted(scores)]


def _show_ranked(result: Result, model: Model) -> str:
    return f"{result['score']:8.4f}  {result['index']:>3}  {_one_line(result['document'])}"


def _tag(model: Model, texts: Texts) -> list[Result]:
    return [{"spans": [asdict(span) for span in spans]} for spans in model.tag(texts["text"])]


def _answer(model: Model, texts: Texts, **options: Any) -> list[Result]:
    return [_best_first(spans, "spans") for spans in model.answer(texts["question"], texts["context"], **options)]


def _show_spans(result: Result, model: Model) -> str:
    def show(text: str, start: int | None, end: int | None, label: str, score: float) -> str:
        place = "" if start is None else f" {start}:{end}"
        return f"{_one_line(text)}  ({label}{place}, {score:.4f})"

    return "\n".join(show(**span) for span in result["spans"]) or "(nothing found)"


def _generations(found: list[Any]) -> list[Result]:
    return [_best_first(each, "generations") if isinstance(each, list) else asdict(each) for each in found]


def _generating(method: str) -> Callable[..., list[Result]]:
    return lambda model, texts, **options: _generations(getattr(model, method)(texts["text"], **options))


def conversation(said: Any, system: str | None) -> list[Any]:
    """One thing that a user says, or a list of messages, after the system's."""
    messages = [{"role": "user", "content": said}] if isinstance(said, str) else said
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def _chat(model: Model, texts: Texts, system: str | None = None, **options: Any) -> list[Result]:
    return _generations(model.chat([conversation(said, system) for said in texts["text"]], **options))


def _show_text(result: Result, model: Model) -> str:
    def show(generation: Result) -> str:
        tokens = [f"{token['logprob']:9.4f}  {token['text']!r}" for token in generation["logprobs"] or ()]
        return "\n".join([generation["text"], *tokens])

    return "\n---\n".join(map(show, result.get("generations", [result])))


def _score(model: Model, texts: Texts) -> list[Result]:
    return [asdict(score) for score in model.score(texts["text"], texts.get("given"))]


def _show_score(result: Result, model: Model) -> str:
    total, tokens = sum(result["logprobs"]), len(result["logprobs"])
    return f"perplexity {result['perplexity']:.4f}  log-probability {total:.4f}  tokens {tokens}"


def _logits(model: Model, texts: Texts, tokenize: bool = False, **options: Any) -> list[Result]:
    from fourfold.tasks.abilities import require, tokenizer_of
    from fourfold.tasks.arguments import string

    require(model.checkpoint, "logits")
    results: list[Result] = []
    for index, ids in enumerate(texts["text"]):
        try:
            if isinstance(ids, str):
                ids = tokenizer_of(model.checkpoint).encode(string(ids)) if tokenize else token_ids(ids)
            results.append({"token_ids": ids, "logits": model.logits(ids, **options)})
        except InputError as error:
            raise InputError(error.reason, index) from None
        except ValueError as error:
            raise InputError(f"{error} Give token ids, or pass --tokenize to give text.", index) from None
    return results


def _show_logits(result: Result, model: Model) -> str:
    tokenizer = model.checkpoint.tokenizer

    def show(token: int, logit: float) -> str:
        text = f" {tokenizer.backend.decode([token], skip_special_tokens=False)!r}" if tokenizer else ""
        return f"{token}{text} {logit:.3f}"

    lines = [[show(int(token), row[token]) for token in (-row).argsort(kind="stable")[:3]] for row in result["logits"]]
    return "\n".join(f"{position:>4}  " + "   ".join(best) for position, best in enumerate(lines))


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


_TRUNCATE = Option("truncate", "Read only the first window of a text longer than the model's limit.", form="flag")
_GENERATION_FIELDS = ("text", "token_ids", "finish_reason", "prompt_tokens", "cached_tokens", "logprobs", "generations")
_WRITER = Task("", "", _generating("generate"), _show_text, _GENERATION_FIELDS, GENERATION, batch_size=64, blocks=True)

_TASKS = (
    Task(
        "embed",
        "Turn each text into a vector.",
        _embed,
        _show_vector,
        ("embedding",),
        (Option("prompt", "Put before each text: a prompt that the checkpoint names, or 'query: '."), _TRUNCATE),
        (Role("text", ("text",), lists=True),),
    ),
    Task(
        "classify",
        "Label each text or pair of texts, by the model's labels or your own.",
        _classify,
        _show_labels,
        ("label", "score", "labels"),
        (
            Option("labels", "Zero-shot labels, between commas or with the option repeated.", "A,B", form="repeated"),
            Option("hypothesis_template", "The zero-shot hypothesis. Default: 'This example is {}.'"),
            Option("multi_label", "Score each label alone. Default: as the checkpoint says.", form="switch"),
            _TRUNCATE,
        ),
        (Role("text", ("text",)), Role("pair", help="The second text of every pair.")),
    ),
    Task(
        "fill",
        "Predict the mask token in each text.",
        _fill,
        _show_labels,
        ("label", "score", "labels"),
        (Option("top_k", "How many tokens to report. Default: 5.", "N", count),),
    ),
    Task(
        "rerank",
        "Score documents against a query.\n\nThe first TEXT is the query, unless an option gives it.",
        _rerank,
        _show_ranked,
        ("index", "score"),
        (Option("top_k", "Print only the best documents for the one query.", "N", count), _TRUNCATE),
        (Role("query", ("query",), "The query for every document."), Role("document", ("document", "text"))),
    ),
    Task("tag", "Find the entities in each text.", _tag, _show_spans, ("spans",), blocks=True),
    Task(
        "answer",
        "Answer a question from a context.\n\nThe first TEXT is the question, unless an option gives one of the two.",
        _answer,
        _show_spans,
        ("text", "start", "end", "label", "score", "spans"),
        (
            Option("top_k", "How many answers to report. Default: 1.", "N", count),
            *(option for option in GENERATION if option.name not in ("top_k", "n", "logprobs")),
        ),
        (
            Role("question", ("question",), "The question for every context."),
            Role("context", ("context", "text"), "The context for every question."),
        ),
        batch_size=64,
        blocks=True,
    ),
    replace(
        _WRITER, name="generate", help="Continue each prompt.", roles=(Role("text", ("prompt", "text"), lists=True),)
    ),
    replace(
        _WRITER,
        name="chat",
        help="Reply to each message.\n\nWith no TEXT on a terminal, hold a conversation.",
        call=_chat,
        options=(
            Option("system", "The system message."),
            Option("template_options", "Variables for the chat template, such as tools.", "JSON", json_object),
            *GENERATION,
        ),
        roles=(Role("text", ("messages", "prompt", "text"), lists=True),),
    ),
    replace(
        _WRITER,
        name="translate",
        help="Translate each text.",
        call=_generating("translate"),
        options=(
            Option("source", "The language of the text, such as en.", "CODE"),
            Option("target", "The language to write, such as fr.", "CODE"),
            *GENERATION,
        ),
        blocks=False,
    ),
    replace(_WRITER, name="summarize", help="Summarise each text.", call=_generating("summarize"), batch_size=16),
    Task(
        "score",
        "Give each text's log-probabilities and perplexity.",
        _score,
        _show_score,
        ("token_ids", "logprobs", "perplexity"),
        roles=(
            Role("given", help="Read but not scored: a decoder's prefix or an encoder-decoder's source."),
            Role("text", ("text",), lists=True),
        ),
        batch_size=64,
    ),
    Task(
        "logits",
        "Give the logits at every position.\n\nTEXT is one sequence's token ids, as 464 3139 or '464,3139'.",
        _logits,
        _show_logits,
        ("token_ids", "logits"),
        (
            Option("tokenize", "The input is text, not token ids.", form="flag"),
            Option("decoder_ids", "An encoder-decoder's target, with its start token.", "IDS", token_ids),
        ),
        (Role("text", ("token_ids", "text"), lists=True),),
        batch_size=1,
        blocks=True,
    ),
)

TASKS = {task.name: task for task in _TASKS}
