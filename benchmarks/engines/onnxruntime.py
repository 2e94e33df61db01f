"""ONNX Runtime: a session for encoders, GenAI for the decoder and optimum-onnx for encoder-decoders."""

import json
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.engines.base import Engine, Notify, Rows, Setup, graph_inputs


def session_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    return options


class Encoder(Engine):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.session = onnxruntime.InferenceSession(self.path / "model.onnx", session_options(self.threads))
        self.input_names = [port.name for port in self.session.get_inputs()]

    def forward(self, rows: Rows) -> np.ndarray:
        return self.session.run(None, graph_inputs(rows, self.input_names))[0]


class Decoder(Engine):
    def __init__(self, setup: Setup) -> None:
        import onnxruntime_genai

        super().__init__(setup)
        self.genai = onnxruntime_genai
        self.genai.disable_telemetry_events()
        config = self.genai.Config(str(self.path))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": self.threads}}}}))
        self.model = self.genai.Model(config)

    def _generator(self, batch: int, length: int) -> Any:
        parameters = self.genai.GeneratorParams(self.model)
        parameters.set_search_options(batch_size=batch, min_length=length, max_length=length, do_sample=False)
        return self.genai.Generator(self.model, parameters)

    def generate(self, prompts: Rows, count: int, on_first_token: Notify | None = None) -> Rows:
        prompt_length = len(prompts[0])
        generator = self._generator(len(prompts), prompt_length + count)
        generator.append_tokens(np.array(prompts, np.int32))
        for step in range(count):
            generator.generate_next_token()
            if on_first_token and step == 0:
                on_first_token()
        return [generator.get_sequence(index)[prompt_length:].tolist() for index in range(len(prompts))]

    def logits(self, token_ids: list[int], decoder_ids: list[int] | None = None) -> np.ndarray:
        generator, rows = self._generator(1, len(token_ids) + 1), []
        for token_id in token_ids:  # the graph gives the last position only
            generator.append_tokens(np.array([token_id], np.int32))
            rows.append(np.array(generator.get_output("logits")[0, -1]))
        return np.stack(rows)


def load_seq2seq(setup: Setup) -> Engine:
    import torch
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    from benchmarks.engines.torch_loop import TorchLoop

    class Seq2Seq(TorchLoop):
        def __init__(self, setup: Setup) -> None:
            super().__init__(setup)
            options = session_options(self.threads)
            # Each of the three graphs has its own threads, which must not spin while another graph runs.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            self.model = ORTModelForSeq2SeqLM.from_pretrained(self.path, use_merged=False, session_options=options)

    torch.set_num_threads(1)  # torch only chooses tokens, and more threads would compete with the runtime's
    return Seq2Seq(setup)


def load(setup: Setup) -> Engine:
    onnxruntime.disable_telemetry_events()
    return {"smollm": Decoder, "t5": load_seq2seq, "bart": load_seq2seq}.get(setup.model, Encoder)(setup)
