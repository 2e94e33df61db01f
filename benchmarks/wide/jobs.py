"""What is timed: a task, a model, and inputs of three sizes."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.text import split_sentences

SIZES = ("tiny", "usual", "tenfold")
TINY = "The ferry leaves at noon."
QUESTION = "Who is speaking?"

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2, T5, FLAN = "openai-community/gpt2", "google-t5/t5-small", "google/flan-t5-small"
NER, SQUAD = "dslim/bert-base-NER", "distilbert/distilbert-base-cased-distilled-squad"

Inputs = Callable[[str, int], list[str]]  # from the prose, and 1 or 10


def sentences(count: int) -> Inputs:
    return lambda prose, times: random.Random(0).sample(split_sentences(prose), count * times)


def passages(count: int, words: int) -> Inputs:
    def cut(prose: str, times: int) -> list[str]:
        every = prose.split()
        return [" ".join(every[start : start + words]) for start in range(0, count * times * words, words)]

    return cut


def document(words: int) -> Inputs:
    return lambda prose, times: [" ".join(prose.split()[: words * times])]


@dataclass(frozen=True)
class Job:
    task: str
    model: str  # a Hugging Face name, or one of `shapes.FAMILIES`
    inputs: Inputs
    usual: str  # those inputs, in words
    options: dict[str, Any] = field(default_factory=dict)
    mask: str | None = None
    in_pieces: bool = False  # fourfold cuts the text up and transformers has no way to, so it is not compared

    @property
    def name(self) -> str:
        return f"{self.task} {self.model.rpartition('/')[2]}, {self.usual}"

    def texts(self, prose: str, size: str) -> list[str]:
        texts = [TINY] if size == "tiny" else self.inputs(prose, 1 if size == "usual" else 10)
        return [text.replace(" ", f" {self.mask} ", 1) for text in texts] if self.mask else texts


def _writing(tokens: int, **options: Any) -> dict[str, Any]:
    """Every engine writes the same number of tokens."""
    return {"min_tokens": tokens, "max_tokens": tokens} | options


_SAMPLED = _writing(32, temperature=0.8, top_p=0.9, repetition_penalty=1.1, seed=1)
_RANDOM_DECODERS = ("qwen2", "qwen3", "gemma3_text", "gemma4_text")
_TO_GERMAN = {"source": "en", "target": "de"}

JOBS = [
    Job("embed", MINILM, sentences(32), "32 sentences"),
    Job("embed", MINILM, document(1000), "1,000 words"),
    Job("embed", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", sentences(16), "16 sentences"),
    Job("embed", "sentence-transformers/all-mpnet-base-v2", sentences(8), "8 sentences"),
    Job("embed", "answerdotai/ModernBERT-base", document(200), "200 words"),
    Job("embed", "deberta-v2", document(200), "200 words"),
    Job("embed", GPT2, sentences(8), "8 sentences"),
    Job("classify", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", sentences(16), "16 sentences"),
    Job("classify", "facebook/bart-large-mnli", sentences(1), "a sentence, 2 labels", {"labels": ["travel", "food"]}),
    Job("fill", "FacebookAI/roberta-base", sentences(8), "8 sentences", mask="<mask>"),
    Job("rerank", "cross-encoder/ms-marco-MiniLM-L6-v2", passages(10, 80), "10 passages"),
    Job("tag", NER, sentences(8), "8 sentences"),
    Job("tag", NER, document(200), "200 words"),
    Job("answer", SQUAD, document(200), "200 words"),
    Job("answer", FLAN, document(200), "200 words", {"max_tokens": 8}, in_pieces=True),
    Job("generate", GPT2, document(60), "60 words", _writing(32)),
    Job("generate", SMOLLM, document(150), "150 words", _writing(32)),
    Job("generate", SMOLLM, sentences(4), "4 prompts, sampled", _SAMPLED),
    Job("generate", SMOLLM, sentences(1), "a prompt, 4 beams", _writing(16, beams=4)),
    Job("generate", FLAN, sentences(4), "4 prompts", _writing(32)),
    *(Job("generate", name, document(150), "150 words", _writing(32)) for name in _RANDOM_DECODERS),
    Job("generate", "marian", sentences(4), "4 prompts, 4 beams", _writing(32, beams=4)),
    Job("chat", SMOLLM, document(150), "150 words", _writing(32)),
    Job("translate", T5, sentences(4), "4 sentences", _TO_GERMAN | {"beams": 4, "max_tokens": 128}),
    Job("translate", T5, document(100), "100 words", _TO_GERMAN, in_pieces=True),
    Job("summarize", T5, document(300), "300 words", in_pieces=True),
    Job("summarize", "facebook/bart-large-cnn", document(70), "70 words", _writing(24)),
    Job("score", GPT2, document(200), "200 words"),
    Job("score", SMOLLM, sentences(8), "8 sentences"),
]
