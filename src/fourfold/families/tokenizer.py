"""Text to token ids and back."""

import json
from copy import copy
from dataclasses import dataclass, replace

import tokenizers
from tokenizers import normalizers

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

    def encode_start(self, text: str) -> list[int]:
        """As the start of a longer text: without the end token that some tokenizers add."""
        ids, added = self.encode(text), self.backend.encode("a").special_tokens_mask
        return ids[: len(ids) - added[::-1].index(0)] if 0 in added else ids

    def encode_rest(self, text: str) -> list[int]:
        """As the rest of a longer text: without the space that SentencePiece puts at a text's start."""
        lead, led, alone = self.encode_batch(["\n", f"\n{text}", text], special_tokens=False)
        return led[len(lead) :] if led[: len(lead)] == lead else alone

    def encode_target(self, text: str) -> list[int]:
        """As an encoder-decoder's labels."""
        return self.encode(text)

    def lowering(self) -> "Tokenizer":
        """A copy that reads text in lower case, as sentence-transformers makes one. [SEP] and its like stay special."""
        backend, own = copy(self.backend), self.backend.normalizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *([] if own is None else [own])])
        backend.encode_special_tokens = self.backend.encode_special_tokens
        return replace(self, backend=backend)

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
