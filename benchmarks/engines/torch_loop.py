"""Encoder-decoders driven by transformers' `generate`, which is also how OpenVINO and ONNX Runtime run them."""

from typing import Any

import numpy as np
import torch

from benchmarks.engines.base import Engine, Rows, Search, padded


def padded_tensors(rows: Rows, pad_id: int = 0) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in padded(rows, pad_id).items()}


class TorchLoop(Engine):
    model: Any

    @torch.inference_mode()
    def transduce(self, rows: Rows, search: Search) -> Rows:
        beam_options = {"early_stopping": True, "length_penalty": search.length_penalty} if search.beams > 1 else {}
        output = self.model.generate(
            **padded_tensors(rows, self.model.config.pad_token_id),
            do_sample=False,
            num_beams=search.beams,
            min_new_tokens=search.min_tokens,
            max_new_tokens=search.max_tokens,
            no_repeat_ngram_size=search.no_repeat_ngram_size,
            **beam_options,
        )
        return output[:, 1:].tolist()  # without the start token

    @torch.inference_mode()
    def logits(self, token_ids: list[int], decoder_ids: list[int] | None = None) -> np.ndarray:
        target = {"decoder_input_ids": torch.tensor([decoder_ids])} if decoder_ids else {}
        return self.model(**padded_tensors([token_ids]), **target).logits[0].float().numpy()
