"""The cases, and the speed that fourfold aims for in each."""

from dataclasses import dataclass

PRECISION_BITS = {"int8": 8, "int4": 4, "bfloat16": 16, "float32": 32}
GEOMETRIC_MEAN_TARGET = 2.0
INT4_TARGET = 1.7
START_TARGET = 0.6  # of transformers' time


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    title: str
    unit: str  # a rate ("tokens/s"), or a duration ("ms", "s")
    int8_target: float | None = None  # times the fastest peer
    precisions: tuple[str, ...] = ("int8", "bfloat16", "float32")

    @property
    def starts_a_process(self) -> bool:
        return self.name.startswith("start_")

    def target(self, precision: str) -> float | None:
        return {"int8": self.int8_target, "int4": INT4_TARGET}.get(precision, 1.0)

    def in_unit(self, seconds_per_item: float) -> float:
        return {"ms": seconds_per_item * 1000, "s": seconds_per_item}.get(self.unit, 1 / seconds_per_item)


CASES = {
    case.name: case
    for case in (
        Case("embed", "minilm", "MiniLM, 512 sentences", "sentences/s", 1.7),
        Case("query", "minilm", "MiniLM, one query", "ms", 2.0),
        Case("bert", "bert", "bert-base, 8 x 128 tokens", "tokens/s", 1.15),
        Case("classify", "distilbert", "DistilBERT, one sentence", "ms", 2.0),
        Case("prefill_512", "smollm", "SmolLM2 prefill, 512 tokens", "tokens/s", 1.7),
        Case("prefill_4096", "smollm", "SmolLM2 prefill, 4,096 tokens", "tokens/s", 1.5),
        Case("decode", "smollm", "SmolLM2 decode, batch 1", "tokens/s", 2.0, tuple(PRECISION_BITS)),
        Case("decode_deep", "smollm", "SmolLM2 decode, depth 4,096", "tokens/s", 2.5),
        Case("decode_batch", "smollm", "SmolLM2 decode, batch 8", "tokens/s", 2.5),
        Case("t5_greedy", "t5", "t5-small, greedy", "tokens/s", 3.5),
        Case("t5_beams", "t5", "t5-small, 4 beams", "tokens/s", 4.0),
        Case("t5_bulk", "t5", "t5-small, 64 sentences", "tokens/s", 3.0),
        Case("bart", "bart", "bart-large-cnn, 4 beams", "s", 2.5),
        Case("prefill_1b", "llama_1b", "1B Llama shape, prefill of 256", "tokens/s", precisions=("int8",)),
        Case("decode_1b", "llama_1b", "1B Llama shape, decode", "tokens/s", precisions=("int8",)),
        Case("prefill_3b", "llama_3b", "3B Llama shape, prefill of 256", "tokens/s", precisions=("int8",)),
        Case("decode_3b", "llama_3b", "3B Llama shape, decode", "tokens/s", precisions=("int8",)),
        Case("start_embed", "minilm", "MiniLM, first embedding", "s", precisions=("int8",)),
        Case("start_generate", "smollm", "SmolLM2, first token", "s", precisions=("int8",)),
        Case("start_translate", "t5", "t5-small, first translation", "s", precisions=("int8",)),
    )
}
