"""`load`, and the model that users hold: a thin layer that checks arguments and calls the tasks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from fourfold.backends import Settings
from fourfold.engine import Engine, Generation, Stream
from fourfold.errors import Error, InputError
from fourfold.families import Checkpoint
from fourfold.spec import Architecture, HeadName, Precision
from fourfold.tasks import arguments
from fourfold.tasks.abilities import require
from fourfold.tasks.adapters import Adapters
from fourfold.tasks.answer import answer
from fourfold.tasks.answer_freely import answer_freely
from fourfold.tasks.arguments import Pair
from fourfold.tasks.chat import Messages, chat, stream_chat
from fourfold.tasks.classify import HYPOTHESIS, classify, classify_zero_shot, rerank, rerank_scale
from fourfold.tasks.embed import embed
from fourfold.tasks.fill import fill
from fourfold.tasks.findings import Label, Ranked, Span
from fourfold.tasks.generate import generate, stream
from fourfold.tasks.loading import choose_caching, choose_settings, open_adapted, open_engine
from fourfold.tasks.reader import Reader
from fourfold.tasks.score import Score, logits, score
from fourfold.tasks.summarize import summarize
from fourfold.tasks.tag import tag
from fourfold.tasks.translate import translate
from fourfold.tasks.windows import Frames

if TYPE_CHECKING:
    from fourfold.tasks.attention import Attention

__all__ = ["Generation", "Label", "Model", "Ranked", "Score", "Span", "load"]

T = TypeVar("T")
Folder = str | os.PathLike[str]
AdapterChoice = Folder | Literal[False] | None
TokenIds = Sequence[int] | NDArray[np.integer]


def load(
    source: Folder,
    *,
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    backend: str = "native",
    adapter: Folder | None = None,
    kv: str | None = None,
    replay: str = "exact",
    prefix_cache: bool | Folder = True,
    speculate: bool | Folder = False,
    cache_memory: int | str | None = None,
    prefix_memory: int | str | None = None,
    prefix_disk: int | str | None = None,
    shard: bool = False,
) -> Model:
    """Load a checkpoint by its Hugging Face name or from its folder. A LoRA adapter brings its base model.

    Args:
        precision: "float32", "bfloat16", "int8" or "int4". By default the checkpoint's own.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one and the backend has the precision there.
        threads: By default, the cores that this process may use.
        backend: "native", or "reference" for plain PyTorch. On a GPU both are plain PyTorch, and "triton" is kernels.
        adapter: A LoRA folder in PEFT's layout, for every call that names no other.
        kv: How keys and values are cached: "float32", "bfloat16", "int8", "fp8" or "fp4". Or the precision decides.
        replay: What a causal encoder-decoder's decoder runs of a prompt. "exact": the least that changes no result.
            "window": its last window, which is quicker and approximate. "full": all of it.
        prefix_cache: Whether a prompt reuses the cache of earlier ones that began alike. A folder adds the disk.
        speculate: Guess tokens ahead, which changes no result: "lookup" in the prompt, "self" with the model's own
            draft layers, or with a smaller model that has the same tokenizer, given as a name or a folder.
        cache_memory: Bytes for all cached keys and values, as a number or as "2GB". By default a third of memory,
            or on a GPU a share of what is free.
        prefix_memory: How much of that the prefix cache may keep. By default a quarter.
        prefix_disk: How much the prefix cache's folder may hold. By default 10 GiB.
        shard: Share out DeepSeek-V4.1's experts and tables among the processes that torchrun started. This returns in
            the first of them. Each of the others does its share of the work, and exits when the first does.
    """
    asked = choose_settings(precision, device, threads, backend, kv, shard)
    caching = choose_caching(replay, prefix_cache, cache_memory, prefix_memory, prefix_disk)
    checkpoint, default = open_adapted("The source", source, adapter)
    adapters = Adapters(checkpoint, default)
    return Model(*open_engine(checkpoint, asked, caching, speculate), adapters)


def _shaped(single: bool, task: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Run a task on a list, and answer in the form that the caller used: one result, or all."""
    try:
        results = task(*args, **options)
    except Error as error:
        if single:
            error.index = None
        raise
    return results[0] if single else results


class Model:
    """A loaded checkpoint, from `fourfold.load`. Several threads may call it at once.

    One input gives one result, and a list gives a list in the same order. Text longer than an encoder's limit is read
    whole, in windows, unless `truncate=True`. Every task takes `adapter`: a LoRA folder for this call, or False to
    run without the one given to `load`.
    """

    def __init__(self, engine: Engine, settings: Settings, adapters: Adapters) -> None:
        self.engine = engine
        self.settings = settings
        self.adapters = adapters
        self._frames = Frames(engine.checkpoint, engine.checkpoint.pipeline.lower_case)

    def __repr__(self) -> str:
        return f"<Model {self.checkpoint.source}: {self.architecture}, {self.precision} on {self.device}>"

    @property
    def checkpoint(self) -> Checkpoint:
        return self.engine.checkpoint

    @property
    def architecture(self) -> Architecture:
        return self.checkpoint.spec.architecture

    @property
    def precision(self) -> Precision:
        return self.settings.precision

    @property
    def device(self) -> str:
        return self.settings.device

    @property
    def threads(self) -> int:
        return self.settings.threads

    @property
    def rerank_scale(self) -> Literal["logit", "probability"]:
        """What the scores from `rerank` are, which the checkpoint decides."""
        return rerank_scale(self.checkpoint)

    def _reader(self, task: str, head: HeadName, adapter: AdapterChoice, truncate: bool = False) -> Reader:
        require(self.checkpoint, task)
        return Reader(
            self.engine, self._frames, head, self.adapters.choose(adapter), arguments.flag("truncate", truncate)
        )

    def embed(
        self,
        texts: str | TokenIds | Iterable[str | TokenIds],
        prompt: str | None = None,
        *,
        truncate: bool = False,
        adapter: AdapterChoice = None,
    ) -> NDArray[np.float32]:
        """A vector [dim], or [n, dim] for a list, pooled as the checkpoint says and else by the mean.

        `prompt` goes before each text. It is the name of one of the checkpoint's prompts or else the prompt itself,
        such as "query: ", and "" turns the default one off. Token ids are read as they are, with nothing added.
        """
        items, single = arguments.strings_or_ids(texts)
        return _shaped(single, embed, self._reader("embed", "embedding", adapter, truncate), items, prompt)

    @overload
    def classify(  # type: ignore[overload-overlap]
        self,
        texts: str | Pair,
        labels: Iterable[str] | None = None,
        *,
        hypothesis_template: str | None = None,
        multi_label: bool | None = None,
        truncate: bool = False,
        adapter: AdapterChoice = None,
    ) -> list[Label]: ...
    @overload
    def classify(
        self,
        texts: Iterable[str | Pair],
        labels: Iterable[str] | None = None,
        *,
        hypothesis_template: str | None = None,
        multi_label: bool | None = None,
        truncate: bool = False,
        adapter: AdapterChoice = None,
    ) -> list[list[Label]]: ...
    def classify(
        self,
        texts: str | Pair | Iterable[str | Pair],
        labels: Iterable[str] | None = None,
        *,
        hypothesis_template: str | None = None,
        multi_label: bool | None = None,
        truncate: bool = False,
        adapter: AdapterChoice = None,
    ) -> list[Label] | list[list[Label]]:
        """Every label with its probability, best first. A regression model's scores are its raw outputs.

        A tuple of two texts is a pair. With `labels`, an entailment model chooses among labels that it was never
        trained on, each put in place of the {} in `hypothesis_template` ("This example is {}."). `multi_label` scores
        each label alone, so that the scores need not sum to 1; by default the checkpoint decides.
        """
        items, single = arguments.strings_or_pairs(texts)
        reader = self._reader("classify", "classes", adapter, truncate)
        multi_label = None if multi_label is None else arguments.flag("multi_label", multi_label)
        if labels is not None:
            template = HYPOTHESIS if hypothesis_template is None else hypothesis_template
            return _shaped(single, classify_zero_shot, reader, items, labels, template, bool(multi_label))
        if hypothesis_template is not None:
            raise InputError("hypothesis_template is for zero-shot classification. Give labels with it.")
        return _shaped(single, classify, reader, items, multi_label)

    @overload
    def fill(self, texts: str, top_k: int = 5, *, adapter: AdapterChoice = None) -> list[Label]: ...  # type: ignore[overload-overlap]
    @overload
    def fill(self, texts: Iterable[str], top_k: int = 5, *, adapter: AdapterChoice = None) -> list[list[Label]]: ...
    def fill(
        self, texts: str | Iterable[str], top_k: int = 5, *, adapter: AdapterChoice = None
    ) -> list[Label] | list[list[Label]]:
        """The likeliest tokens for the text's one mask token, with their probabilities."""
        items, single = arguments.strings(texts)
        return _shaped(single, fill, self._reader("fill", "tokens", adapter), items, arguments.count("top_k", top_k))

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        *,
        truncate: bool = False,
        adapter: AdapterChoice = None,
    ) -> list[Ranked]:
        """The documents by relevance, best first. `rerank_scale` says whether scores are logits or probabilities.

        A long document gets the score of its best window.
        """
        items, _ = arguments.strings(documents, "The document")
        top_k = None if top_k is None else arguments.count("top_k", top_k)
        return rerank(
            self._reader("rerank", "classes", adapter, truncate), arguments.string(query, "The query"), items
        )[:top_k]

    @overload
    def tag(self, texts: str, *, adapter: AdapterChoice = None) -> list[Span]: ...  # type: ignore[overload-overlap]
    @overload
    def tag(self, texts: Iterable[str], *, adapter: AdapterChoice = None) -> list[list[Span]]: ...
    def tag(self, texts: str | Iterable[str], *, adapter: AdapterChoice = None) -> list[Span] | list[list[Span]]:
        """The entities in a text of any length, in order. A span is whole words, and its score is their mean."""
        items, single = arguments.strings(texts)
        return _shaped(single, tag, self._reader("tag", "tags", adapter), items)

    @overload
    def answer(
        self, question: str, context: str, top_k: int = 1, *, adapter: AdapterChoice = None, **options: Any
    ) -> list[Span]: ...
    @overload
    def answer(
        self,
        question: str | Iterable[str],
        context: str | Iterable[str],
        top_k: int = 1,
        *,
        adapter: AdapterChoice = None,
        **options: Any,
    ) -> list[list[Span]]: ...
    def answer(
        self,
        question: str | Iterable[str],
        context: str | Iterable[str],
        top_k: int = 1,
        *,
        adapter: AdapterChoice = None,
        **options: Any,
    ) -> list[Span] | list[list[Span]]:
        """The likeliest answers in a context of any length, best first, with their probabilities.

        Two lists are paired item by item, and one string goes with every item of a list. A model with a span head
        points at its answer, of at most `max_tokens` (30). An encoder-decoder such as flan-t5 writes one, and takes the
        options of `generate`.
        """
        questions, one_question = arguments.strings(question, "The question")
        contexts, one_context = arguments.strings(context, "The context")
        if not one_question and not one_context and len(questions) != len(contexts):
            raise InputError(f"There are {len(questions)} questions and {len(contexts)} contexts. Give one for each.")
        questions = questions * len(contexts) if one_question else questions
        contexts = contexts * len(questions) if one_context else contexts
        single, top_k = one_question and one_context, arguments.count("top_k", top_k)
        if "spans" in self.checkpoint.spec.heads:
            return _shaped(
                single, answer, self._reader("answer", "spans", adapter), questions, contexts, top_k, **options
            )
        chosen = self.adapters.choose(adapter)
        return _shaped(single, answer_freely, self.engine, questions, contexts, top_k, adapter=chosen, **options)

    @overload
    def generate(self, prompts: str | TokenIds, *, adapter: AdapterChoice = None, **options: Any) -> Generation: ...
    @overload
    def generate(
        self, prompts: Iterable[str | TokenIds], *, adapter: AdapterChoice = None, **options: Any
    ) -> list[Generation]: ...
    def generate(
        self, prompts: str | TokenIds | Iterable[str | TokenIds], *, adapter: AdapterChoice = None, **options: Any
    ) -> Any:
        """Continue a prompt, or with an encoder-decoder respond to it. The result holds the new tokens only.

        The options are max_tokens, min_tokens, temperature (0 is greedy), top_k, top_p, min_p, seed, stop, n, beams,
        length_penalty, early_stopping, repetition_penalty, frequency_penalty, presence_penalty, logit_bias,
        no_repeat_ngram_size, logprobs, json_schema and cache_salt. Their defaults are the checkpoint's. With `n` above
        1, each prompt gives a list.
        """
        items, single = arguments.strings_or_ids(prompts)
        return _shaped(single, generate, self.engine, items, adapter=self.adapters.choose(adapter), **options)

    def stream(self, prompt: str | TokenIds, *, adapter: AdapterChoice = None, **options: Any) -> Stream:
        """The text of `generate`, piece by piece as it is written. Closing the iterator stops the work."""
        items, single = arguments.strings_or_ids(prompt)
        if not single:
            raise InputError(f"stream takes one prompt, not a list of {len(items)}. Use generate for several.")
        return stream(self.engine, items[0], adapter=self.adapters.choose(adapter), **options)

    def chat(self, messages: Messages | Sequence[Messages], *, adapter: AdapterChoice = None, **options: Any) -> Any:
        """The assistant's next turn, after messages such as {"role": "user", "content": "Hello"}.

        A list of conversations gives a list of replies.
        """
        many = isinstance(messages, list) and len(messages) > 0 and all(isinstance(each, list) for each in messages)
        items = messages if many else [messages]
        return _shaped(not many, chat, self.engine, items, adapter=self.adapters.choose(adapter), **options)

    def stream_chat(self, messages: Messages, *, adapter: AdapterChoice = None, **options: Any) -> Stream:
        """The text of `chat`, piece by piece as it is written."""
        return stream_chat(self.engine, messages, adapter=self.adapters.choose(adapter), **options)

    @overload
    def translate(
        self,
        texts: str,
        source: str | None = None,
        target: str | None = None,
        *,
        adapter: AdapterChoice = None,
        **options: Any,
    ) -> Generation: ...
    @overload
    def translate(
        self,
        texts: Iterable[str],
        source: str | None = None,
        target: str | None = None,
        *,
        adapter: AdapterChoice = None,
        **options: Any,
    ) -> list[Generation]: ...
    def translate(
        self,
        texts: str | Iterable[str],
        source: str | None = None,
        target: str | None = None,
        *,
        adapter: AdapterChoice = None,
        **options: Any,
    ) -> Any:
        """Translate between languages named by codes such as "en" and "fr", with the options of `generate`."""
        items, single = arguments.strings(texts)
        chosen = self.adapters.choose(adapter)
        return _shaped(single, translate, self.engine, items, source=source, target=target, adapter=chosen, **options)

    @overload
    def summarize(self, texts: str, *, adapter: AdapterChoice = None, **options: Any) -> Generation: ...
    @overload
    def summarize(self, texts: Iterable[str], *, adapter: AdapterChoice = None, **options: Any) -> list[Generation]: ...
    def summarize(self, texts: str | Iterable[str], *, adapter: AdapterChoice = None, **options: Any) -> Any:
        """Summarise, with the options of `generate`."""
        items, single = arguments.strings(texts)
        return _shaped(single, summarize, self.engine, items, adapter=self.adapters.choose(adapter), **options)

    @overload
    def score(self, texts: str | TokenIds, given: str | None = None, *, adapter: AdapterChoice = None) -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(
        self,
        texts: Iterable[str | TokenIds],
        given: str | Iterable[str] | None = None,
        *,
        adapter: AdapterChoice = None,
    ) -> list[Score]: ...
    def score(
        self,
        texts: str | TokenIds | Iterable[str | TokenIds],
        given: str | Iterable[str] | None = None,
        *,
        adapter: AdapterChoice = None,
    ) -> Score | list[Score]:
        """Each token's log-probability after those before it, and the perplexity.

        `given` is read but not scored: a decoder's prefix or an encoder-decoder's source, for all texts or for each.
        """
        items, single = arguments.strings_or_ids(texts)
        return _shaped(single, score, self.engine, items, given=given, adapter=self.adapters.choose(adapter))

    def logits(
        self, token_ids: TokenIds, decoder_ids: TokenIds | None = None, *, adapter: AdapterChoice = None
    ) -> NDArray[np.float32]:
        """One sequence's logits, [positions, vocabulary]. `decoder_ids` includes the decoder's start token."""
        chosen = self.adapters.choose(adapter)
        return logits(self.engine, token_ids, decoder_ids, adapter=chosen)  # type: ignore[arg-type]

    def attention(
        self,
        text: str | TokenIds | Pair,
        target: str | TokenIds | None = None,
        *,
        layers: Iterable[int] | None = None,
        adapter: AdapterChoice = None,
        **options: Any,
    ) -> Attention:
        """The weights of every layer and head, or of those `layers`, on one text of up to 4,096 tokens.

        `target` is a decoder's continuation or an encoder-decoder's output. Given options of `generate` instead, such
        as `max_tokens`, the model writes its own; an encoder-decoder always does. The weights are worked out in float32
        on the CPU, whatever the model was loaded as. The result shows in a notebook, and `save` writes it as a page.
        """
        from fourfold.tasks.attention import attention  # with its pages, which a start need not import

        chosen, mode = self.adapters.choose(adapter), self.engine.cache.caching.replay
        return attention(
            self.checkpoint, lambda: self.engine, mode, text, target, layers, self.threads, chosen, options
        )
