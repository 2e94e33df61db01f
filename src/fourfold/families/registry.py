"""The families, by their config's `model_type`."""

from dataclasses import replace

from fourfold.errors import CheckpointError
from fourfold.families import bart, bert, deberta, gemma3, gpt2, llama, modernbert, own, t5
from fourfold.families.family import Family
from fourfold.spec import ModelSpec

FAMILIES: dict[str, Family] = {
    "bart": bart.BART,
    "bert": bert.BERT,
    "deberta-v2": deberta.DEBERTA,
    "distilbert": bert.DISTILBERT,
    "fourfold": own.OWN,
    "gemma3": gemma3.GEMMA3,
    "gemma3_text": gemma3.GEMMA3_TEXT,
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


def fitted(family: Family, spec: ModelSpec) -> Family:
    """The family, with the ":gated" entries of its table in force if this model's feed-forwards are gated."""
    if family.names and any(stack.layers[0].feed_forward.gated for stack in spec.stacks.values()):
        gated = {name.removesuffix(":gated"): entry for name, entry in family.names.items() if name.endswith(":gated")}
        return replace(family, names={**family.names, **gated})
    return family
