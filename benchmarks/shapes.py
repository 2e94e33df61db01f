"""Larger decoders, as random weights: their speed depends only on their shapes, so nothing is downloaded."""

import json
import shutil
from pathlib import Path

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # those of Llama 3.2
    "llama_1b": dict(zip(_SIZES, (2048, 8192, 16, 32, 8), strict=True)) | {"vocab_size": 128256},
    "llama_3b": dict(zip(_SIZES, (3072, 8192, 28, 24, 8), strict=True)) | {"vocab_size": 128256},
}
DECODERS = ("smollm", *SHAPES)


def write_random_checkpoint(model: str, template: Path, folder: Path) -> None:
    """`template` is a Llama checkpoint, which lends its other settings and its tokenizer."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    folder.mkdir(parents=True, exist_ok=True)
    for path in template.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    config = json.loads((template / "config.json").read_text()) | SHAPES[model] | {"torch_dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in LlamaForCausalLM(LlamaConfig(**config)).named_parameters()}
    torch.manual_seed(0)
    tensors = {
        name: (torch.randn(shape).mul_(0.02) if len(shape) == 2 else torch.ones(shape)).half()
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
