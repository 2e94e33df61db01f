"""OpenVINO: the runtime for encoders, GenAI for the decoder and optimum-intel for encoder-decoders.

Options: "bf16" for bfloat16 arithmetic, "sdpa" to decode without paged attention.
"""

from typing import Any

import numpy as np
import openvino

from benchmarks.engines.base import Engine, Notify, Rows, Setup, graph_inputs, padded
from benchmarks.shapes import DECODERS


def properties(engine: Engine) -> dict[str, Any]:
    chosen: dict[str, Any] = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": engine.threads,
        "INFERENCE_PRECISION_HINT": "bf16" if "bf16" in engine.setup.options else "f32",
    }
    if engine.split:
        chosen["ENABLE_CPU_PINNING"] = False  # else every copy pins itself to the first core
    if engine.setup.weights in ("f32", "f16"):
        chosen["KV_CACHE_PRECISION"] = engine.setup.weights  # the default is 8 bits, whatever the weights
    return chosen


def compile_graph(engine: Engine) -> openvino.CompiledModel:
    return openvino.Core().compile_model(engine.path / "openvino_model.xml", "CPU", properties(engine))


class Encoder(Engine):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        graph = compile_graph(self)
        self.input_names = [port.any_name for port in graph.inputs]
        self.request = graph.create_infer_request()

    def forward(self, rows: Rows) -> np.ndarray:
        return self.request.infer(graph_inputs(rows, self.input_names), share_inputs=True, share_outputs=True)[0]


class Decoder(Engine):
    def __init__(self, setup: Setup) -> None:
        import openvino_genai

        super().__init__(setup)
        self.genai = openvino_genai
        if "sdpa" in setup.options:
            attention = {"ATTENTION_BACKEND": "SDPA"}
        else:
            scheduler = openvino_genai.SchedulerConfig()
            scheduler.enable_prefix_caching = False
            scheduler.max_num_batched_tokens = 8192  # a whole prompt in one step
            attention = {"scheduler_config": scheduler}
        self.pipeline = openvino_genai.LLMPipeline(self.path, "CPU", **properties(self), **attention)

    def generate(self, prompts: Rows, count: int, on_first_token: Notify | None = None) -> Rows:
        inputs = self.genai.TokenizedInputs(*(openvino.Tensor(array) for array in padded(prompts).values()))
        streaming = {"streamer": self._streamer(on_first_token)} if on_first_token else {}
        result = self.pipeline.generate(inputs, max_new_tokens=count, ignore_eos=True, do_sample=False, **streaming)
        return result.tokens

    def _streamer(self, on_first_token: Notify) -> Any:
        running, pending = self.genai.StreamingStatus.RUNNING, [on_first_token]

        class FirstTokenStreamer(self.genai.StreamerBase):
            def write(self, token: int | list[int]) -> Any:
                if pending:
                    pending.pop()()
                return running

            def end(self) -> None:
                pass

        return FirstTokenStreamer()

    def logits(self, token_ids: list[int], decoder_ids: list[int] | None = None) -> np.ndarray:
        state = {"position_ids": np.arange(len(token_ids))[None], "beam_idx": np.zeros(1, np.int32)}
        return compile_graph(self).create_infer_request().infer(padded([token_ids]) | state)[0][0]


def load_seq2seq(setup: Setup) -> Engine:
    import torch
    from optimum.intel import OVModelForSeq2SeqLM

    from benchmarks.engines.torch_loop import TorchLoop

    class Seq2Seq(TorchLoop):
        def __init__(self, setup: Setup) -> None:
            super().__init__(setup)
            self.model = OVModelForSeq2SeqLM.from_pretrained(self.path, ov_config=properties(self))

    torch.set_num_threads(1)  # torch only chooses tokens, and more threads would compete with OpenVINO's
    return Seq2Seq(setup)


def load(setup: Setup) -> Engine:
    if setup.model in DECODERS:
        return Decoder(setup)
    return {"t5": load_seq2seq, "bart": load_seq2seq}.get(setup.model, Encoder)(setup)
