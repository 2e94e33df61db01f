"""Text to token ids and back."""

import json
from dataclasses import dataclass

import tokenizers

from fourfold.errors import InputError

# What transformers' `clean_up_tokenization_spaces` does, in its order.
_CLEAN_UPS = [
    (spaced, spaced.strip()) for spaced in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
]


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer  # with no padding and no truncation
    special_tokens: dict[str, str]  # "mask_token", "bos_token", "eos_token" and so on
    chat_template: str | None
    uses_segments: bool  # whether transformers passes the model token_type_ids
    max_length: int | None = None  # the length that the tokenizer's config states
    cleans_spaces: bool = False  # whether `decode` closes up the space before punctuation

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return self.encode_batch([text], special_tokens)[0]

    def encode_batch(self, texts: list[str], special_tokens: bool = True) -> list[list[int]]:
        try:
            return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=special_tokens)]
        except (TypeError, UnicodeError) as error:
            raise not_text() from error

    def encode_target(self, text: str) -> list[int]:
        """As an encoder-decoder's labels."""
        return self.encode(text)

    def decode(self, ids: list[int]) -> str:
        """Without special tokens."""
        text = self.backend.decode(ids, skip_special_tokens=True)
        for spaced, closed in _CLEAN_UPS if self.cleans_spaces else ():
            text = text.replace(spaced, closed)
        return text


def not_text() -> InputError:
    return InputError("A text must be a string of valid Unicode, with no lone surrogates. Decode its source as UTF-8.")


def parse_tokenizer(entry: bytes) -> Tokenizer:
    """From what `tokenizer_conversion.convert` wrote: a line of settings, then the `tokenizers` library's JSON."""
    line, _, serialised = entry.partition(b"\n")
    settings, backend = json.loads(line), tokenizers.Tokenizer.from_buffer(serialised)
    backend.encode_special_tokens = settings.pop("split_special_tokens")  # which its JSON does not keep
    if "marian" in settings:
        from fourfold.families.marian_tokenizer import MarianTokenizer

        return MarianTokenizer.parse(backend, settings)
    return Tokenizer(backend, **settings)
