"""Text to token ids and back."""

from dataclasses import dataclass

import tokenizers


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer  # with no padding and no truncation
    special_tokens: dict[str, str]  # "mask_token", "bos_token", "eos_token" and so on
    chat_template: str | None
    uses_segments: bool  # whether transformers passes the model token_type_ids

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        raise NotImplementedError

    def encode_batch(self, texts: list[str], special_tokens: bool = True) -> list[list[int]]:
        raise NotImplementedError

    def encode_target(self, text: str) -> list[int]:
        """As an encoder-decoder's labels."""
        raise NotImplementedError

    def decode(self, ids: list[int]) -> str:
        """Without special tokens."""
        raise NotImplementedError
