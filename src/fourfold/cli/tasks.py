"""Each task's command: its options, and how a result is shown."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fourfold.bulk import WORK, Result, Role, Texts, Work
from fourfold.cli.options import GENERATION, Option, count, json_object, token_ids
from fourfold.errors import InputError

if TYPE_CHECKING:
    from fourfold.api import Model


@dataclass(frozen=True)
class Task:
    name: str
    help: str
    show: Callable[[Result, Model], str]
    options: tuple[Option, ...] = ()
    blocks: bool = False  # whether a result may take several lines, so that a blank line parts two

    @property
    def work(self) -> Work:
        return _LOGITS if self.name == "logits" else WORK[self.name]


def _show_vector(result: Result, model: Model) -> str:
    vector = result["embedding"]
    if sys.stdout.isatty() and len(vector) > 6:
        return " ".join(f"{value:7.4f}" for value in vector[:6]) + f" ... ({len(vector)} values)"
    return " ".join(f"{value:.9g}" for value in vector.tolist())


def _show_labels(result: Result, model: Model) -> str:
    return "  ".join(f"{_one_line(each['label'])} {each['score']:.4f}" for each in result["labels"])


def _show_ranked(result: Result, model: Model) -> str:
    return f"{result['score']:8.4f}  {result['index']:>3}  {_one_line(result['document'])}"


def _show_spans(result: Result, model: Model) -> str:
    def show(text: str, start: int | None, end: int | None, label: str, score: float) -> str:
        place = "" if start is None else f" {start}:{end}"
        return f"{_one_line(text)}  ({label}{place}, {score:.4f})"

    return "\n".join(show(**span) for span in result["spans"]) or "(nothing found)"


def _show_text(result: Result, model: Model) -> str:
    def show(generation: Result) -> str:
        tokens = [f"{token['logprob']:9.4f}  {token['text']!r}" for token in generation["logprobs"] or ()]
        return "\n".join([generation["text"], *tokens])

    return "\n---\n".join(map(show, result.get("generations", [result])))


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
_LOGITS = Work(_logits, ("token_ids", "logits"), (Role("text", ("token_ids", "text"), lists=True),), batch_size=1)

_TASKS = (
    Task(
        "embed",
        "Turn each text into a vector.",
        _show_vector,
        (Option("prompt", "Put before each text: a prompt that the checkpoint names, or 'query: '."), _TRUNCATE),
    ),
    Task(
        "classify",
        "Label each text or pair, by the model's labels or your own.",
        _show_labels,
        (
            Option("labels", "Zero-shot labels, between commas or with the option repeated.", "A,B", form="repeated"),
            Option("hypothesis_template", "The zero-shot hypothesis. Default: 'This example is {}.'"),
            Option("multi_label", "Score each label alone. Default: as the checkpoint says.", form="switch"),
            _TRUNCATE,
        ),
    ),
    Task(
        "fill",
        "Predict the mask token in each text.",
        _show_labels,
        (Option("top_k", "How many tokens to report. Default: 5.", "N", count),),
    ),
    Task(
        "rerank",
        "Score documents against a query.\n\nThe first TEXT is the query, unless an option gives it.",
        _show_ranked,
        (Option("top_k", "Print only the best documents for the one query.", "N", count), _TRUNCATE),
    ),
    Task("tag", "Find the entities in each text.", _show_spans, blocks=True),
    Task(
        "answer",
        "Answer a question from a context.\n\nThe first TEXT is the question, unless an option gives one of the two.",
        _show_spans,
        (
            Option("top_k", "How many answers to report. Default: 1.", "N", count),
            *(option for option in GENERATION if option.name not in ("top_k", "n", "logprobs")),
        ),
        blocks=True,
    ),
    Task("generate", "Continue each prompt.", _show_text, GENERATION, blocks=True),
    Task(
        "chat",
        "Reply to each message.\n\nWith no TEXT on a terminal, hold a conversation.",
        _show_text,
        (
            Option("system", "The system message."),
            Option("template_options", "Variables for the chat template, such as tools.", "JSON", json_object),
            *GENERATION,
        ),
        blocks=True,
    ),
    Task(
        "translate",
        "Translate each text.",
        _show_text,
        (
            Option("source", "The language of the text, such as en.", "CODE"),
            Option("target", "The language to write, such as fr.", "CODE"),
            *GENERATION,
        ),
    ),
    Task("summarize", "Summarise each text.", _show_text, GENERATION, blocks=True),
    Task("score", "Give each text's log-probabilities and perplexity.", _show_score),
    Task(
        "logits",
        "Give the logits at every position.\n\nTEXT is one sequence's token ids, as 464 3139 or '464,3139'.",
        _show_logits,
        (
            Option("tokenize", "The input is text, not token ids.", form="flag"),
            Option("decoder_ids", "An encoder-decoder's target, with its start token.", "IDS", token_ids),
        ),
        blocks=True,
    ),
)

TASKS = {task.name: task for task in _TASKS}
