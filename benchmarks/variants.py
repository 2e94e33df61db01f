"""The settings worth trying for each engine on this CPU."""

from dataclasses import dataclass

from benchmarks import machine
from benchmarks.cases import CASES, PRECISION_BITS
from benchmarks.shapes import SHAPES

PEERS = ("openvino", "onnxruntime", "ctranslate2", "llamacpp")
ENGINES = ("transformers", *PEERS, "fourfold")


def _cases_of(*models: str) -> frozenset[str]:
    return frozenset(name for name, case in CASES.items() if case.model in models and not case.starts_a_process)


ENCODING = _cases_of("minilm", "bert", "distilbert")
DECODING = _cases_of("smollm")
SEQ2SEQ = _cases_of("t5", "bart")
TIMED = ENCODING | DECODING | SEQ2SEQ
LARGE = _cases_of(*SHAPES)
STARTS = frozenset(CASES) - TIMED - LARGE
BULK = frozenset({"embed", "bert", "t5_bulk"})
LONG = frozenset({"prefill_4096", "decode_deep"})
MEMORY_BOUND = frozenset({"query", "classify", "decode", "decode_batch", "t5_greedy", "t5_beams"})


@dataclass(frozen=True)
class Variant:
    engine: str
    weights: str  # the converted model's name
    bits: int  # of the narrowest thing in a matrix product, which decides the rows it competes in
    cases: frozenset[str]
    options: tuple[str, ...] = ()  # "split" is one single-threaded copy for each core; the rest are the engine's

    @property
    def name(self) -> str:
        return f"{self.engine} {'-'.join((self.weights, *self.options))}"

    def competes_at(self, precision: str) -> bool:
        """Wider formats compete too, except in the 4-bit row, which compares like with like."""
        return self.bits == 4 if precision == "int4" else self.bits >= PRECISION_BITS[precision]


def _openvino() -> list[Variant]:
    def variant(weights: str, bits: int, cases: frozenset[str], *options: str) -> Variant:
        return Variant("openvino", weights, bits, cases, options)

    # Without the instructions, a request for bfloat16 arithmetic is ignored or emulated.
    arithmetic = ("bf16",) if machine.has_bfloat16() else ()
    half_cases = TIMED if arithmetic else MEMORY_BOUND | {"decode_deep", "bart"}
    return [
        variant("w8a8", 8, ENCODING | {"start_embed"}, *arithmetic),
        variant("w8a8", 8, ENCODING & BULK, *arithmetic, "split"),
        variant("w8", 8, DECODING | LARGE | SEQ2SEQ | {"query", "classify", "start_generate"}, *arithmetic),
        variant("w8", 8, DECODING, *arithmetic, "sdpa"),
        variant("w8", 8, SEQ2SEQ & BULK, *arithmetic, "split"),
        variant("w4", 4, frozenset({"decode"}), *arithmetic),
        variant("w4", 4, frozenset({"decode"}), *arithmetic, "sdpa"),
        variant("f16", 16, half_cases, *arithmetic),
        variant("f16", 16, half_cases & BULK, *arithmetic, "split"),
        variant("f32", 32, TIMED),
        variant("f32", 32, BULK, "split"),
    ]


def _onnxruntime() -> list[Variant]:
    return [
        Variant("onnxruntime", "int8", 8, TIMED | STARTS - {"start_translate"}),
        Variant("onnxruntime", "int8", 8, BULK, ("split",)),
        Variant("onnxruntime", "int4", 4, frozenset({"decode"})),
        Variant("onnxruntime", "f32", 32, TIMED),
        Variant("onnxruntime", "f32", 32, BULK, ("split",)),
    ]


def _ctranslate2() -> list[Variant]:
    # Small inputs can be faster on one thread than on several, so they try "split" too.
    split_cases = BULK | {"query", "t5_greedy", "t5_beams"}
    return [
        Variant("ctranslate2", "int8", 8, TIMED | STARTS),
        Variant("ctranslate2", "int8", 8, split_cases, ("split",)),
        Variant("ctranslate2", "f32", 32, TIMED - LONG),
        Variant("ctranslate2", "f32", 32, split_cases, ("split",)),
    ]


def _llamacpp() -> list[Variant]:
    cases = DECODING | _cases_of("minilm", "bert")
    half = "bf16" if machine.has_bfloat16() else "f16"
    # Flash attention usually helps long prompts and can slow decoding, so both are tried.
    return [
        Variant("llamacpp", "q8_0", 8, cases | LARGE | {"start_embed", "start_generate"}, ("flash",)),
        Variant("llamacpp", "q8_0", 8, DECODING),
        Variant("llamacpp", "q4_0", 4, frozenset({"decode"}), ("flash",)),
        Variant("llamacpp", "q4_0", 4, frozenset({"decode"})),
        Variant("llamacpp", half, 16, cases, ("flash",)),
        Variant("llamacpp", half, 16, frozenset({"decode", "decode_deep"})),
        Variant("llamacpp", "f32", 32, DECODING - LONG, ("flash",)),
    ]


def _transformers() -> list[Variant]:
    # Emulated bfloat16 can only win where reading the weights is the limit.
    half_cases = TIMED | STARTS if machine.has_bfloat16() else MEMORY_BOUND
    return [REFERENCE, Variant("transformers", "bfloat16", 16, half_cases)]


def _fourfold() -> list[Variant]:
    return [
        Variant("fourfold", precision, bits, frozenset(n for n, case in CASES.items() if precision in case.precisions))
        for precision, bits in PRECISION_BITS.items()
    ]


REFERENCE = Variant("transformers", "float32", 32, TIMED | STARTS)
VARIANTS = {
    variant.name: variant
    for variant in (*_transformers(), *_onnxruntime(), *_ctranslate2(), *_openvino(), *_llamacpp(), *_fourfold())
    if variant.cases
}
