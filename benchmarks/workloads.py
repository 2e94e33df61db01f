"""One run of each case, the same for every engine."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from benchmarks.engines.base import Engine, Rows, Search
from benchmarks.inputs import QUERY, REVIEW, SENTENCE, Inputs
from benchmarks.timing import timed

DECODE_STEPS = 128
SHORT_PROMPT = 8
BERT_START, BERT_END = 101, 102
T5_LAST_SPECIAL = 1  # padding is 0 and the end is 1

Run = dict[str, float]  # seconds for each item (a sentence, a token or a call), by case


@dataclass(frozen=True)
class Workload:
    run: Callable[[Engine, Inputs], Run]
    # A small input of the same kind. It lets a run that takes many seconds count without being repeated.
    warm_up: Callable[[Engine, Inputs], object]
    batch_sizes: tuple[int, ...] = ()  # to try, for engines that leave batching to their caller


def bert_rows(inputs: Inputs) -> Rows:
    return [[BERT_START, *inputs.token_ids[at : at + 126], BERT_END] for at in range(0, 8 * 126, 126)]


def _embed(engine: Engine, inputs: Inputs) -> Run:
    return {"embed": timed(engine.embed, inputs.sentences)[0] / len(inputs.sentences)}


def _query(engine: Engine, inputs: Inputs) -> Run:
    return {"query": timed(engine.embed, [QUERY])[0]}


def _bert(engine: Engine, inputs: Inputs) -> Run:
    rows = bert_rows(inputs)
    return {"bert": timed(engine.embed_ids, rows)[0] / sum(map(len, rows))}


def _classify(engine: Engine, inputs: Inputs) -> Run:
    return {"classify": timed(engine.classify, REVIEW)[0]}


def _generation_seconds(engine: Engine, prompts: Rows, count: int) -> float:
    seconds, outputs = timed(engine.generate, prompts, count)
    if [len(output) for output in outputs] != [count] * len(prompts):
        raise RuntimeError(f"Asked for {count} tokens for each prompt but got {[len(row) for row in outputs]}.")
    return seconds


def _prefill(case: str, tokens: int) -> Workload:
    def run(engine: Engine, inputs: Inputs) -> Run:
        return {case: _generation_seconds(engine, [inputs.token_ids[:tokens]], 1) / tokens}

    return Workload(run, _warm_decoder)


def _long_prompt(engine: Engine, inputs: Inputs) -> Run:
    """Split one call at its first token: the difference of two calls would be lost in the prefill's variation."""
    marks = [perf_counter()]
    engine.generate([inputs.token_ids], 1 + DECODE_STEPS, lambda: marks.append(perf_counter()))
    start, first_token, end = *marks, perf_counter()
    return {
        "prefill_4096": (first_token - start) / len(inputs.token_ids),
        "decode_deep": (end - first_token) / DECODE_STEPS,
    }


def _decode(case: str, batch: int, steps: int = DECODE_STEPS) -> Workload:
    def prompts(inputs: Inputs) -> Rows:
        return [inputs.token_ids[64 * index : 64 * index + SHORT_PROMPT] for index in range(batch)]

    def run(engine: Engine, inputs: Inputs) -> Run:
        first_token = _generation_seconds(engine, prompts(inputs), 1)
        whole = _generation_seconds(engine, prompts(inputs), 1 + steps)
        return {case: (whole - first_token) / (steps * batch)}

    return Workload(run, lambda engine, inputs: engine.generate(prompts(inputs), 4))


def _translate(case: str, beams: int = 1, bulk: bool = False) -> Workload:
    def texts(inputs: Inputs) -> list[str]:
        return inputs.sentences[:64] if bulk else [SENTENCE]

    def run(engine: Engine, inputs: Inputs) -> Run:
        seconds, outputs = timed(engine.translate, texts(inputs), Search(beams))
        # Engines differ in whether they return padding and the end token, so count the words and one end each.
        tokens = sum(token_id > T5_LAST_SPECIAL for output in outputs for token_id in output) + len(outputs)
        return {case: seconds / tokens}

    def warm_up(engine: Engine, inputs: Inputs) -> Rows:
        return engine.translate(texts(inputs)[:8], Search(beams, max_tokens=4))

    return Workload(run, warm_up, (32, 16, 64) if bulk else ())


def _summary_search(tokens: int) -> Search:
    return Search(beams=4, min_tokens=tokens, max_tokens=tokens, no_repeat_ngram_size=3, length_penalty=2.0)


def _summarize(engine: Engine, inputs: Inputs) -> Run:
    return {"bart": timed(engine.summarize, inputs.article, _summary_search(80))[0]}


def _warm_decoder(engine: Engine, inputs: Inputs) -> Rows:
    return engine.generate([inputs.token_ids[:128]], 4)


LONG_PROMPT = Workload(_long_prompt, _warm_decoder)
WORKLOADS = {
    "embed": Workload(_embed, lambda engine, inputs: engine.embed(inputs.sentences[:16]), (16, 8, 32)),
    "query": Workload(_query, _query),
    "bert": Workload(_bert, lambda engine, inputs: engine.embed_ids(bert_rows(inputs)[:2])),
    "classify": Workload(_classify, _classify),
    "prefill_512": _prefill("prefill_512", 512),
    "prefill_4096": LONG_PROMPT,
    "decode": _decode("decode", batch=1),
    "decode_deep": LONG_PROMPT,
    "decode_batch": _decode("decode_batch", batch=8),
    **{case: _prefill(case, 256) for case in ("prefill_1b", "prefill_3b")},
    **{case: _decode(case, batch=1, steps=24) for case in ("decode_1b", "decode_3b")},
    "t5_greedy": _translate("t5_greedy"),
    "t5_beams": _translate("t5_beams", beams=4),
    "t5_bulk": _translate("t5_bulk", bulk=True),
    "bart": Workload(_summarize, lambda engine, inputs: engine.summarize(SENTENCE, _summary_search(3))),
}
