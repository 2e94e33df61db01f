"""Hugging Face transformers as it comes: SDPA attention, no torch.compile."""

import numpy as np
import torch
import transformers

from benchmarks.engines.base import Notify, Rows, Setup
from benchmarks.engines.torch_loop import TorchLoop, padded_tensors

MODEL_CLASSES = {
    "distilbert": "AutoModelForSequenceClassification",
    "smollm": "AutoModelForCausalLM",
    "t5": "AutoModelForSeq2SeqLM",
    "bart": "AutoModelForSeq2SeqLM",
}


class Transformers(TorchLoop):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        torch.set_num_threads(self.threads)
        model_class = getattr(transformers, MODEL_CLASSES.get(setup.model, "AutoModel"))
        self.model = model_class.from_pretrained(setup.checkpoint, dtype=getattr(torch, setup.weights))

    @torch.inference_mode()
    def forward(self, rows: Rows) -> np.ndarray:
        return self.model(**padded_tensors(rows))[0].float().numpy()

    @torch.inference_mode()
    def generate(self, prompts: Rows, count: int, on_first_token: Notify | None = None) -> Rows:
        prompt_length = len(prompts[0])

        def watch(token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if on_first_token and token_ids.shape[1] == prompt_length:
                on_first_token()
            return scores

        output = self.model.generate(
            **padded_tensors(prompts),
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
            logits_processor=[watch],
        )
        return output[:, prompt_length:].tolist()


load = Transformers
