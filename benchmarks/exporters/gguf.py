"""GGUF files for llama.cpp, whose own converter is not part of its Python package.

The files hold no vocabulary, because the benchmark passes token ids.
"""

import ctypes
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import safetensors

from benchmarks.exporters import run_from_command_line
from benchmarks.shapes import SHAPES

FILE_TYPES = {
    "f16": llama_cpp.LLAMA_FTYPE_MOSTLY_F16,
    "bf16": llama_cpp.LLAMA_FTYPE_MOSTLY_BF16,
    "q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}


def float_tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    for name, stored in safetensors.deserialize(path.read_bytes()):
        if stored["dtype"] == "F32":
            yield name, np.frombuffer(stored["data"], np.float32).reshape(stored["shape"])
        elif stored["dtype"] == "F16":  # GGUF takes 16-bit matrices, but not vectors
            half = np.frombuffer(stored["data"], np.float16).reshape(stored["shape"])
            yield name, half if half.ndim == 2 else half.astype(np.float32)
        elif stored["dtype"] == "BF16":  # NumPy has no such type; it is the upper half of a float32
            widened = np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16
            yield name, widened.view(np.float32).reshape(stored["shape"])


def interleave_rotary_halves(weight: np.ndarray, head_dim: int) -> np.ndarray:
    """transformers pairs row i of a head with row i + head_dim / 2; llama.cpp pairs neighbours."""
    within_head = np.arange(head_dim).reshape(2, -1).T.ravel()
    return weight.reshape(-1, head_dim, weight.shape[1])[:, within_head].reshape(weight.shape)


def describe(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    if config["model_type"] == "bert":
        writer.add_causal_attention(False)
        writer.add_token_type_count(config["type_vocab_size"])
        writer.add_layer_norm_eps(config["layer_norm_eps"])
    else:
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def write_exact(source: Path, path: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    writer = gguf.GGUFWriter(path, config["model_type"])
    describe(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config["model_type"].upper()], config["num_hidden_layers"])
    for name, tensor in sorted(float_tensors(source / "model.safetensors"), key=lambda item: item[0]):
        module, _, parameter = name.removeprefix("bert.").rpartition(".")
        if module.split(".")[0] in ("cls", "pooler"):
            continue
        if module.endswith(("q_proj", "k_proj")):
            tensor = interleave_rotary_halves(tensor, config["hidden_size"] // config["num_attention_heads"])
        parameter = {"gamma": "weight", "beta": "bias"}.get(parameter, parameter)
        writer.add_tensor(f"{names[module]}.{parameter}", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def export(model: str, source: Path, target: Path) -> None:
    exact = target / "f32"
    write_exact(source, exact)
    for weights, file_type in FILE_TYPES.items():
        if model in SHAPES and weights != "q8_0":
            continue
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = file_type
        if llama_cpp.llama_model_quantize(bytes(exact), bytes(target / weights), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantise {exact} to {weights}.")
    if model in SHAPES:  # only one format is timed, and these are large
        exact.unlink()


if __name__ == "__main__":
    run_from_command_line(export)
