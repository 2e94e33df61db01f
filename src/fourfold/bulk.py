"""Tasks on the rows of a table: the texts that each reads, and the fields that it adds. A bad row spoils no other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from fourfold.errors import Error
from fourfold.files.rows import Row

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

    def problem(self, column: str, value: object) -> str | None:
        """Why a cell cannot be this text."""
        if value is None or (isinstance(value, str) and self.columns and not value.strip()):
            return f"Column {column!r} is empty. Fill it in, or remove the row."
        if not isinstance(value, str) and not (self.lists and isinstance(value, list)):
            return f"Column {column!r} holds {value!r:.40}, which is not text. Store it as a string."
        return None


@dataclass(frozen=True)
class Work:
    call: Callable[..., list[Result]]  # (model, texts by role, **options)
    fields: tuple[str, ...]  # all that a result may have
    roles: tuple[Role, ...] = (Role("text", ("text",)),)
    batch_size: int = 512


def attempt(batch: list[Row], call: Callable[[list[Row]], list[Result]], keep_going: bool) -> None:
    """Give each row its result or its problem. Unless `keep_going`, rows after the first bad one get neither."""
    usable = []
    for row in batch:
        if row.problem is None:
            usable.append(row)
        elif not keep_going:
            break
    waiting = [usable]
    while waiting:
        if not (rows := waiting.pop()):
            continue
        try:
            results = call(rows)
        except Error as error:
            if error.index is None:  # an option or the model is at fault, not a row
                raise
            rows[error.index].problem = error.reason
            # In halves, or a batch of nothing but bad rows would be read again for each of them.
            rest = rows[error.index + 1 :] if keep_going else []
            waiting += [rest[len(rest) // 2 :], rest[: len(rest) // 2], rows[: error.index]]
        else:
            for row, result in zip(rows, results, strict=True):
                row.result = result


def _embed(model: Model, texts: Texts, **options: Any) -> list[Result]:
    return [{"embedding": vector} for vector in model.embed(texts["text"], **options)]


def _flat(found: Any) -> Result:
    """The fields of a dataclass that holds no other. `asdict` copies each number, at a cost near a small model's."""
    return {name: getattr(found, name) for name in found.__match_args__}


def _best_first(found: list[Any], name: str, fields: Callable[[Any], Result] = _flat) -> Result:
    """The best one's fields, which suit a table, and then the whole list."""
    every = [fields(each) for each in found]
    return (every[0] if every else {}) | {name: every}


def _classify(model: Model, texts: Texts, labels: list[str] | None = None, **options: Any) -> list[Result]:
    if labels and len(labels) == 1:
        labels = [label.strip() for label in labels[0].split(",") if label.strip()]
    inputs = list(zip(texts["text"], texts["pair"], strict=True)) if "pair" in texts else texts["text"]
    return [_best_first(found, "labels") for found in model.classify(inputs, labels, **options)]


def _fill(model: Model, texts: Texts, **options: Any) -> list[Result]:
    return [_best_first(found, "labels") for found in model.fill(texts["text"], **options)]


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


def _tag(model: Model, texts: Texts) -> list[Result]:
    return [{"spans": [_flat(span) for span in spans]} for spans in model.tag(texts["text"])]


def _answer(model: Model, texts: Texts, **options: Any) -> list[Result]:
    return [_best_first(spans, "spans") for spans in model.answer(texts["question"], texts["context"], **options)]


def _generations(found: list[Any]) -> list[Result]:
    return [_best_first(each, "generations", asdict) if isinstance(each, list) else asdict(each) for each in found]


def _generating(method: str) -> Callable[..., list[Result]]:
    return lambda model, texts, **options: _generations(getattr(model, method)(texts["text"], **options))


def conversation(said: Any, system: str | None) -> list[Any]:
    """One thing that a user says, or a list of messages, after the system's."""
    messages = [{"role": "user", "content": said}] if isinstance(said, str) else said
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def _chat(model: Model, texts: Texts, system: str | None = None, **options: Any) -> list[Result]:
    return _generations(model.chat([conversation(said, system) for said in texts["text"]], **options))


def _score(model: Model, texts: Texts) -> list[Result]:
    return [_flat(score) for score in model.score(texts["text"], texts.get("given"))]


_LABELS = "label", "score", "labels"
_WRITTEN = "text", "token_ids", "finish_reason", "prompt_tokens", "cached_tokens", "logprobs", "generations"
_TEXT_OR_IDS = Role("text", ("text",), lists=True)

WORK = {
    "embed": Work(_embed, ("embedding",), (_TEXT_OR_IDS,)),
    "classify": Work(
        _classify, _LABELS, (Role("text", ("text",)), Role("pair", help="The second text of every pair."))
    ),
    "fill": Work(_fill, _LABELS),
    "rerank": Work(
        _rerank,
        ("index", "score"),
        (Role("query", ("query",), "The query for every document."), Role("document", ("document", "text"))),
    ),
    "tag": Work(_tag, ("spans",)),
    "answer": Work(
        _answer,
        ("text", "start", "end", "label", "score", "spans"),
        (
            Role("question", ("question",), "The question for every context."),
            Role("context", ("context", "text"), "The context for every question."),
        ),
        batch_size=64,
    ),
    "generate": Work(_generating("generate"), _WRITTEN, (Role("text", ("prompt", "text"), lists=True),), 64),
    "chat": Work(_chat, _WRITTEN, (Role("text", ("messages", "prompt", "text"), lists=True),), 64),
    "translate": Work(_generating("translate"), _WRITTEN, batch_size=64),
    "summarize": Work(_generating("summarize"), _WRITTEN, batch_size=16),
    "score": Work(
        _score,
        ("token_ids", "logprobs", "perplexity"),
        (Role("given", help="Read but not scored: a decoder's prefix or an encoder-decoder's source."), _TEXT_OR_IDS),
        batch_size=64,
    ),
}
