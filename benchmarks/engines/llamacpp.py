"""llama.cpp through its C interface, which avoids the overhead of the binding's Python classes.

Option: "flash" for flash attention.
"""

import weakref
from typing import Any

import llama_cpp
import numpy as np
from numpy.ctypeslib import as_array

from benchmarks.engines.base import Engine, Notify, Rows, Setup
from benchmarks.shapes import DECODERS

MAX_BATCH_TOKENS = 4096
# Encoder attention spans everything packed into a call, so small packs are fastest.
ENCODER_PACK_TOKENS = 128

DISCARD_LOG = llama_cpp.llama_log_callback(lambda level, text, data: None)


class LlamaCpp(Engine):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        llama_cpp.llama_log_set(DISCARD_LOG, None)
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(bytes(self.path), llama_cpp.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {self.path}.")
        self.batch = llama_cpp.llama_batch_init(MAX_BATCH_TOKENS, 0, 1)

    def _new_context(self, **settings: int) -> Any:
        parameters = llama_cpp.llama_context_default_params()
        settings |= {"n_threads": self.threads, "n_threads_batch": self.threads}
        settings |= {"flash_attn_type": int("flash" in self.setup.options), "n_batch": MAX_BATCH_TOKENS}
        for name, value in settings.items():
            setattr(parameters, name, value)
        context = llama_cpp.llama_init_from_model(self.model, parameters)
        weakref.finalize(self, llama_cpp.llama_free, context)
        return context

    def _run(self, context: Any, rows: Rows, first_position: int = 0, all_outputs: bool = False) -> None:
        batch, slot = self.batch, 0
        tokens, positions, counts, sequences, wanted = (
            batch.token,
            batch.pos,
            batch.n_seq_id,
            batch.seq_id,
            batch.logits,
        )
        for sequence, row in enumerate(rows):
            for position, token_id in enumerate(row, first_position):
                tokens[slot], positions[slot], wanted[slot] = token_id, position, all_outputs
                counts[slot], sequences[slot][0] = 1, sequence
                slot += 1
            wanted[slot - 1] = True
        batch.n_tokens = slot
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")


class Encoder(LlamaCpp):
    batches_itself = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.width = llama_cpp.llama_model_n_embd(self.model)
        self.context = self._new_context(
            embeddings=True,
            pooling_type=llama_cpp.LLAMA_POOLING_TYPE_MEAN,
            kv_unified=True,
            n_seq_max=64,
            n_ctx=512,
            n_ubatch=512,
        )

    def embed_ids(self, rows: Rows) -> np.ndarray:
        packs: list[Rows] = []
        for row in rows:
            if not packs or sum(map(len, packs[-1])) + len(row) > ENCODER_PACK_TOKENS:
                packs.append([])
            packs[-1].append(row)
        vectors = []
        for pack in packs:
            self._run(self.context, pack, all_outputs=True)
            for sequence in range(len(pack)):
                vectors.append(
                    as_array(llama_cpp.llama_get_embeddings_seq(self.context, sequence), [self.width]).copy()
                )
        return np.stack(vectors)


class Decoder(LlamaCpp):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.contexts: dict[int, Any] = {}

    def _empty_context(self, sequences: int) -> Any:
        if sequences not in self.contexts:
            self.contexts[sequences] = self._new_context(n_ctx=MAX_BATCH_TOKENS + 256, n_seq_max=sequences)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.contexts[sequences]), False)
        return self.contexts[sequences]

    def _outputs(self, context: Any, count: int) -> np.ndarray:
        return as_array(llama_cpp.llama_get_logits(context), [count, self.vocabulary])

    def generate(self, prompts: Rows, count: int, on_first_token: Notify | None = None) -> Rows:
        context, rows, position, steps = self._empty_context(len(prompts)), prompts, 0, []
        for step in range(count):
            self._run(context, rows, position)
            position += len(rows[0])
            steps.append(self._outputs(context, len(rows)).argmax(axis=1))
            rows = steps[-1][:, None].tolist()
            if on_first_token and step == 0:
                on_first_token()
        return np.stack(steps, axis=1).tolist()

    def logits(self, token_ids: list[int], decoder_ids: list[int] | None = None) -> np.ndarray:
        context = self._empty_context(1)
        self._run(context, [token_ids], all_outputs=True)
        return self._outputs(context, len(token_ids)).copy()


def load(setup: Setup) -> Engine:
    return Decoder(setup) if setup.model in DECODERS else Encoder(setup)
