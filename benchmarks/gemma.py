"""Random Gemma 3n and Gemma 4 models of about 120M parameters, beside transformers: python -m benchmarks.gemma FOLDER

The models are made in the folder, and kept for the next run.
"""

import argparse
import time
from pathlib import Path

import torch
import transformers

import fourfold

PROMPT, NEW_TOKENS = 1024, 64
_COMMON = {"vocab_size": 16384, "vocab_size_per_layer_input": 16384, "hidden_size_per_layer_input": 64}
_COMMON |= {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4, "num_key_value_heads": 1}
_COMMON |= {"head_dim": 128, "sliding_window": 512, "final_logit_softcapping": 30.0, "eos_token_id": None}
_COMMON |= {"num_hidden_layers": 20, "num_kv_shared_layers": 10}
_COMMON |= {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 4}
CONFIGS = {
    "gemma3n_text": _COMMON | {"laurel_rank": 16, "activation_sparsity_pattern": [0.95] * 6 + [0.0] * 14},
    "gemma4_text": _COMMON | {"global_head_dim": 256, "use_double_wide_mlp": True},
}


def rates(generate, repeats):
    """Tokens a second, in prefill and in decoding. `generate(count)` continues the prompt."""

    def seconds(count):
        start = time.perf_counter()
        generate(count)
        return time.perf_counter() - start

    first, whole = (min(seconds(count) for _ in range(repeats)) for count in (1, 1 + NEW_TOKENS))
    return f"prefill {PROMPT / first:,.0f}, decode {NEW_TOKENS / (whole - first):,.0f}"


def compare(folder, repeats):
    prompt = torch.randint(3, 16384, (1, PROMPT), generator=torch.Generator().manual_seed(0))
    settings = [{"precision": "float32"}, {"precision": "int8"}, {"precision": "int8", "replay": "full"}]
    for options in settings:
        ours = fourfold.load(folder, device="cpu", prefix_cache=False, **options)
        measured = rates(lambda n, m=ours: m.generate(prompt[0].tolist(), max_tokens=n, temperature=0), repeats)
        print(folder.name, *options.values(), measured, flush=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    measured = rates(lambda count: theirs.generate(prompt, max_new_tokens=count, do_sample=False), repeats)
    print(folder.name, "transformers float32", measured, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    for family, settings in CONFIGS.items():
        if not (given.folder / family).exists():
            config = transformers.AutoConfig.for_model(family, **settings)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(given.folder / family)
        compare(given.folder / family, given.repeats)


if __name__ == "__main__":
    main()
