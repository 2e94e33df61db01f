"""The families, by their config's `model_type`."""

from fourfold.errors import CheckpointError
from fourfold.families import (
    bart,
    bert,
    deberta,
    deepseek,
    gemma3,
    gemma3n,
    gemma4,
    gpt2,
    llama,
    modernbert,
    own,
    smollm3,
    t5,
)
from fourfold.families.family import Family

FAMILIES: dict[str, Family] = {
    "bart": bart.BART,
    "bert": bert.BERT,
    "deberta-v2": deberta.DEBERTA,
    "deepseek_v41": deepseek.DEEPSEEK_V41,
    "distilbert": bert.DISTILBERT,
    "fourfold": own.OWN,
    "gemma3": gemma3.GEMMA3,
    "gemma3_text": gemma3.GEMMA3_TEXT,
    "gemma3n": gemma3n.GEMMA3N,
    "gemma3n_text": gemma3n.GEMMA3N_TEXT,
    "gemma4": gemma4.GEMMA4,
    "gemma4_text": gemma4.GEMMA4_TEXT,
    "gemma4_unified": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.GEMMA4_TEXT,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "marian": bart.MARIAN,
    "mistral": llama.MISTRAL,
    "modernbert": modernbert.MODERNBERT,
    "mpnet": bert.MPNET,
    "mt5": t5.T5,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "roberta": bert.ROBERTA,
    "smollm3": smollm3.SMOLLM3,
    "t5": t5.T5,
    "xlm-roberta": bert.ROBERTA,
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"This checkpoint's model_type is {model_type!r}, which is not a supported family. "
            f"Use one of: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]
