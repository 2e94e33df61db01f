"""The routes that are one library call each. They run on a request's own thread."""

from base64 import b64encode
from collections.abc import Iterable, Sequence

from starlette.responses import Response

from fourfold.engine import Generation
from fourfold.server import bodies
from fourfold.server.bodies import listed
from fourfold.server.choices import new_id, usage
from fourfold.server.refusals import Refusal
from fourfold.server.responses import Json, as_json, as_list
from fourfold.server.visit import Visit
from fourfold.tasks.abilities import require
from fourfold.tasks.arguments import Text
from fourfold.tasks.reader import head_width


def embed(visit: Visit, body: bodies.Embed) -> Response:
    model, texts = visit.served.model, listed(body.input)
    require(model.checkpoint, "embed")
    if body.dimensions not in (None, width := head_width(model.checkpoint.spec, "embedding")):
        raise Refusal(f"This model's vectors have {width} dimensions, not {body.dimensions}.", "dimensions")
    visit.limit_texts((texts, 1), ([body.prompt or ""], len(texts)))
    vectors = model.embed(texts, body.prompt, truncate=body.truncate, adapter=visit.served.folder).astype("<f4")
    packed = body.encoding_format == "base64"
    values = (b64encode(vector.tobytes()).decode() if packed else vector.tolist() for vector in vectors)
    return _results(visit, ({"object": "embedding", "embedding": value} for value in values))


def rerank(visit: Visit, body: bodies.Rerank) -> Response:
    model = visit.served.model
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    visit.limit_texts((texts, 1), ([body.query], len(texts)))
    ranking = model.rerank(body.query, texts, body.top_n, truncate=body.truncate, adapter=visit.served.folder)
    results = [
        {"index": each.index, "relevance_score": each.score}
        | ({"document": {"text": texts[each.index]}} if body.return_documents else {})
        for each in ranking
    ]
    head = {"id": new_id("rerank"), "model": visit.served.name, "scale": model.rerank_scale}
    return as_json(head | {"results": results, "usage": _read(visit)})


def classify(visit: Visit, body: bodies.Classify) -> Response:
    items = [each if isinstance(each, str) else tuple(each) for each in listed(body.input)]
    texts, labels = [text for each in items for text in ([each] if isinstance(each, str) else each)], body.labels or []
    visit.limit_inputs(len(items) * len(labels), "labels", "pairs of a text and a label")
    template = [body.hypothesis_template or ""], len(items) * len(labels)
    visit.limit_texts((texts, len(labels) or 1), (labels, len(items)), template)
    found = visit.served.model.classify(
        items,
        body.labels,
        hypothesis_template=body.hypothesis_template,
        multi_label=body.multi_label,
        truncate=body.truncate,
        adapter=visit.served.folder,
    )
    return _results(visit, ({"labels": each} for each in found))


def tag(visit: Visit, body: bodies.Tag) -> Response:
    texts = listed(body.input)
    visit.limit_texts((texts, 1))
    return _results(visit, ({"spans": each} for each in visit.served.model.tag(texts, adapter=visit.served.folder)))


def fill(visit: Visit, body: bodies.Fill) -> Response:
    texts = listed(body.input)
    visit.limit_texts((texts, 1))
    found = visit.served.model.fill(texts, body.top_k, adapter=visit.served.folder)
    return _results(visit, ({"labels": each} for each in found))


def answer(visit: Visit, body: bodies.Answer) -> Response:
    model = visit.served.model
    questions, contexts = listed(body.question), listed(body.context)
    _limit_pairs(visit, questions, contexts)
    options: Json = {} if body.max_tokens is None else {"max_tokens": body.max_tokens}
    # With a list on either side, the library gives a list for each pair.
    question = questions if isinstance(body.context, str) else body.question
    found = model.answer(question, body.context, body.top_k, adapter=visit.served.folder, **options)
    return _results(visit, ({"spans": each} for each in found))


def score(visit: Visit, body: bodies.Score) -> Response:
    texts = listed(body.input)
    _limit_pairs(visit, texts, listed(body.given or ""))
    return _results(visit, map(vars, visit.served.model.score(texts, body.given, adapter=visit.served.folder)))


def translate(visit: Visit, body: bodies.Translate) -> Response:
    served, texts = visit.served, _documents(visit, body)
    options = body.options()
    return _written(visit, served.model.translate(texts, body.source, body.target, adapter=served.folder, **options))


def summarize(visit: Visit, body: bodies.Summarize) -> Response:
    served, texts = visit.served, _documents(visit, body)
    return _written(visit, served.model.summarize(texts, adapter=served.folder, **body.options()))


def _documents(visit: Visit, body: bodies.Summarize) -> list[str]:
    texts = listed(body.input)
    longest = max(0, body.max_tokens or 0, body.min_tokens or 0)
    visit.limit_texts((texts, 1), written=len(texts) * longest * max(1, body.beams or 1))
    return texts


def _limit_pairs(visit: Visit, first: Sequence[Text], second: Sequence[Text]) -> None:
    """One text goes with every item of a list."""
    visit.limit_texts((first, len(second) if len(first) == 1 else 1), (second, len(first) if len(second) == 1 else 1))


def _written(visit: Visit, results: list[Generation]) -> Response:
    work = visit.work
    work.cached_tokens = sum(each.cached_tokens for each in results)
    work.written_tokens = sum(len(each.token_ids) for each in results)
    data = ({"text": each.text, "finish_reason": each.finish_reason} for each in results)
    return _results(visit, data, usage(work))


def _results(visit: Visit, items: Iterable[Json], used: Json | None = None) -> Response:
    head = {"object": "list", "model": visit.served.name, "usage": used or _read(visit)}
    return as_list(head, ({"index": index, **item} for index, item in enumerate(items)))


def _read(visit: Visit) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), visit.work.prompt_tokens)
