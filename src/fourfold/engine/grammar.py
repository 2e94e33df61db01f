"""Output that follows a JSON schema, by masking the tokens that llguidance rules out."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import llguidance
import numpy as np

from fourfold.backends.base import Logits
from fourfold.errors import InputError, TaskError
from fourfold.families.tokenizer import Tokenizer

# Given free white space, a small model can write it until max_tokens.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """One sequence's place in a schema."""

    def __init__(self, matcher: llguidance.LLMatcher, tokens: llguidance.LLTokenizer) -> None:
        self._matcher, self._tokens = matcher, tokens
        self._check()

    def fork(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), self._tokens)

    def mask(self, row: Logits) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, len(row))
        self._check()
        np.copyto(row, -np.inf, where=allowed == 0)

    def add(self, token: int) -> bool:
        """True when the value is complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def skip(self, text: str) -> bool:
        """Move past text that has been written already. False if the schema does not allow it."""
        tokens = self._tokens.greedy_tokenize(text)
        return self._matcher.try_consume_tokens(tokens) == len(tokens)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"json_schema cannot be followed: {self._matcher.get_error():.500}")


class GrammarCompiler:
    """Indexing a vocabulary takes up to a second, so each model keeps one of these."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end: frozenset[int]) -> None:
        size = max(vocabulary, tokenizer.backend.get_vocab_size())
        try:
            self._tokens = llguidance.LLTokenizer(tokenizer.backend.to_str(), size, sorted(end) or None)
        except ValueError as error:
            raise TaskError(
                f"json_schema needs a tokenizer that can spell any byte, and this model's cannot ({error}). "
                "Use a model such as HuggingFaceTB/SmolLM2-135M-Instruct."
            ) from None

    def compile(self, schema: Mapping[str, Any] | str) -> Grammar:
        try:
            text = schema if isinstance(schema, str) else json.dumps(dict(schema))
            grammar = llguidance.LLMatcher.grammar_from_json_schema(text, defaults=_LAYOUT)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"json_schema is not a valid JSON object: {error}") from None
        return Grammar(llguidance.LLMatcher(self._tokens, grammar, log_level=0), self._tokens)
