"""Marian's tokenizer: a SentencePiece model for each language, under a vocabulary with ids of its own.

The `tokenizers` library cannot say "split by one table, number by another", so SentencePiece itself encodes. `backend`
decodes, and gives character offsets; its own ids differ only around a piece that one of the two tables lacks.
"""

import base64
import re
from dataclasses import dataclass, field
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from fourfold.families.tokenizer import Tokenizer, not_text

_LANGUAGE = re.compile(r">>.*?<<", re.DOTALL)
_FOREIGN_SCORE = -1e3  # times its length squared: the other language's pieces are a last resort, a character at a time


@dataclass(frozen=True)
class MarianTokenizer(Tokenizer):
    source: Any = None
    target: Any = None
    ids: dict[str, int] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> "MarianTokenizer":
        source, target = (
            sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(model))
            for model in settings.pop("marian")
        )
        return cls(backend, **settings, source=source, target=target, ids=backend.get_vocab())

    def encode_batch(self, texts: list[str], special_tokens: bool = True) -> list[list[int]]:
        return [self._encode(text, self.source, special_tokens) for text in texts]

    def encode_target(self, text: str) -> list[int]:
        return self._encode(text, self.target, special_tokens=True)

    def decode(self, ids: list[int]) -> str:
        return super().decode(ids).strip()

    def _encode(self, text: str, model: Any, special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except (AttributeError, UnicodeError) as error:
            raise not_text() from error
        specials, pieces = self.special_tokens.values(), []
        for part in re.split(f"({'|'.join(map(re.escape, specials))})", text):
            if part in specials:
                pieces.append(part)
            elif language := _LANGUAGE.match(part):
                pieces += [language[0], *model.encode(part[language.end() :], out_type=str)]
            else:
                pieces += model.encode(part, out_type=str)
        pieces += [self.special_tokens["eos_token"]] * special_tokens
        unknown = self.ids[self.special_tokens["unk_token"]]
        return [self.ids.get(piece, unknown) for piece in pieces]


def convert_marian(loaded: Any) -> tuple[list[str], tokenizers.Tokenizer]:
    """From transformers' MarianTokenizer: its two models, and a backend."""
    from sentencepiece import sentencepiece_model_pb2

    if loaded.separate_vocabs:
        raise ValueError("separate_vocabs is not supported")
    pieces = sorted(loaded.encoder, key=loaded.encoder.get)
    if loaded.get_vocab() != {piece: index for index, piece in enumerate(pieces)}:
        raise ValueError("vocab.json must number every token, from 0 and without gaps")
    serialised = [model.serialized_model_proto() for model in (loaded.spm_source, loaded.spm_target)]
    source = sentencepiece_model_pb2.ModelProto.FromString(serialised[0])  # type: ignore[attr-defined]
    scores = {piece.piece: piece.score for piece in source.pieces}
    scored = [(piece, scores.get(piece, _FOREIGN_SCORE * len(piece) ** 2)) for piece in pieces]
    backend = tokenizers.Tokenizer(models.Unigram(scored, loaded.unk_token_id))
    table = source.normalizer_spec.precompiled_charsmap
    spaces = [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(" {2,}"), " ")]
    backend.normalizer = normalizers.Sequence([normalizers.Precompiled(table), *spaces] if table else spaces)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    end = loaded.eos_token
    backend.post_processor = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", [(end, loaded.eos_token_id)])
    backend.add_special_tokens(loaded.all_special_tokens)
    backend.add_tokens(loaded.supported_language_codes)
    return [base64.b64encode(model).decode() for model in serialised], backend
