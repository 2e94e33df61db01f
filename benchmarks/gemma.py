"""Random Gemma 3n and Gemma 4 models of about 120M parameters, beside transformers.

`python -m benchmarks.gemma FOLDER` makes the models in the folder, and keeps them for the next run.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import fourfold
from benchmarks.command import new_parser, table_head, table_row
from benchmarks.timing import generation_seconds, timed

PROMPT, NEW_TOKENS, VOCABULARY = 1024, 64, 16384
SETTINGS: dict[str, dict[str, Any]] = {
    "float32": {"precision": "float32"},
    "int8": {"precision": "int8"},
    "int8, full replay": {"precision": "int8", "replay": "full"},
}
_COMMON = dict(
    vocab_size=VOCABULARY, vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=64,
    hidden_size=512, intermediate_size=2048, num_attention_heads=4, num_key_value_heads=1, head_dim=128,
    sliding_window=512, final_logit_softcapping=30.0, eos_token_id=None, num_hidden_layers=20, num_kv_shared_layers=10,
    layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 4,
)  # fmt: skip
CONFIGS = {
    "gemma3n_text": _COMMON | {"laurel_rank": 16, "activation_sparsity_pattern": [0.95] * 6 + [0.0] * 14},
    "gemma4_text": _COMMON | {"global_head_dim": 256, "use_double_wide_mlp": True},
}


def rates(seconds: Callable[[int], float], repeats: int) -> list[str]:
    """Tokens a second, in prefill and in decoding. `seconds(count)` times that many tokens after the prompt."""
    seconds(2)  # which compiles the kernels
    first, whole = (min(seconds(count) for _ in range(repeats)) for count in (1, 1 + NEW_TOKENS))
    return [f"{PROMPT / first:,.0f}", f"{NEW_TOKENS / (whole - first):,.0f}"]


def compare(folder: Path, repeats: int) -> None:
    prompt = torch.randint(3, VOCABULARY, (1, PROMPT), generator=torch.Generator().manual_seed(0))
    for name, options in SETTINGS.items():
        ours = fourfold.load(folder, device="cpu", prefix_cache=False, **options)
        measured = rates(partial(generation_seconds, ours, prompt[0].tolist()), repeats)
        print(table_row(folder.name, name, *measured), flush=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    measured = rates(lambda count: timed(theirs.generate, prompt, max_new_tokens=count, do_sample=False)[0], repeats)
    print(table_row(folder.name, "transformers float32", *measured), flush=True)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    print(table_head(["Model", "Engine"], ["Prefill, tokens/s", "Decode, tokens/s"]))
    for family, settings in CONFIGS.items():
        if not (given.folder / family / "model.safetensors").exists():
            config = transformers.AutoConfig.for_model(family, **settings)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(given.folder / family)
        compare(given.folder / family, given.repeats)


if __name__ == "__main__":
    main()
