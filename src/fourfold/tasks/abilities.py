"""Which tasks a checkpoint can do, and what to say when it cannot."""

from fourfold.errors import TaskError
from fourfold.families import Checkpoint
from fourfold.families.tokenizer import Tokenizer
from fourfold.spec import HeadName

_ARCHITECTURES = {
    "encoder": "an encoder",
    "decoder": "a decoder",
    "encoder-decoder": "an encoder-decoder",
    "causal-encoder-decoder": "a causal encoder-decoder",
}

_DECODER = "a decoder such as HuggingFaceTB/SmolLM2-135M-Instruct"
_ABLE = {
    "embed": "an encoder such as sentence-transformers/all-MiniLM-L6-v2",
    "classify": "an encoder tuned to classify, such as distilbert/distilbert-base-uncased-finetuned-sst-2-english, "
    "or an NLI model such as facebook/bart-large-mnli for labels of your own",
    "fill": "an encoder with a masked-token head, such as google-bert/bert-base-uncased",
    "rerank": "a cross-encoder such as cross-encoder/ms-marco-MiniLM-L6-v2",
    "tag": "an encoder tuned to tag tokens, such as dslim/bert-base-NER",
    "answer": "an encoder tuned to find answers, such as distilbert/distilbert-base-cased-distilled-squad, "
    "or an instruction-tuned encoder-decoder such as google/flan-t5-small",
    "generate": f"{_DECODER}, or an encoder-decoder such as google/flan-t5-small",
    "stream": f"{_DECODER}, or an encoder-decoder such as google/flan-t5-small",
    "chat": "an instruction-tuned decoder such as HuggingFaceTB/SmolLM2-135M-Instruct",
    "translate": "an encoder-decoder such as google-t5/t5-small, or an instruction-tuned decoder",
    "summarize": "an encoder-decoder such as facebook/bart-large-cnn, or an instruction-tuned decoder",
    "score": "a decoder such as openai-community/gpt2, or an encoder-decoder such as google-t5/t5-small",
    "logits": "a language model such as openai-community/gpt2 or google-bert/bert-base-uncased",
}

_HEADS: dict[str, tuple[HeadName, str]] = {
    "embed": ("embedding", "it has no head that pools a text into a vector"),
    "classify": ("classes", "its checkpoint has no classification head"),
    "rerank": ("classes", "its checkpoint has no head that scores a query and a document together"),
    "tag": ("tags", "its checkpoint has no head that labels tokens"),
    "logits": ("tokens", "its checkpoint has no head that predicts tokens"),
    "fill": ("tokens", "its checkpoint has no masked-token head"),
}


def require(checkpoint: Checkpoint, task: str) -> None:
    """Raise a TaskError unless the model can do the task, which is named as its method is."""
    if reason := obstacle(checkpoint, task):
        architecture = _ARCHITECTURES[checkpoint.spec.architecture]
        raise TaskError(f"{checkpoint.source} is {architecture} and cannot do `{task}`: {reason}. Use {_ABLE[task]}.")


def obstacle(checkpoint: Checkpoint, task: str) -> str | None:
    """Why the model cannot do the task; None if it can."""
    spec = checkpoint.spec
    if task == "attention":
        return None
    if task == "fill" and spec.decoder:
        return "it predicts each token from those before it, not a masked one from both sides"
    if task in _HEADS:
        head, reason = _HEADS[task]
        return None if head in spec.heads else reason
    has_source = spec.architecture == "encoder-decoder"
    if task == "answer":
        writes = has_source and "tokens" in spec.heads
        return None if writes or "spans" in spec.heads else "its checkpoint has no head that finds a span in a text"
    if spec.decoder is None:
        return "every token sees the whole text, so it has no next token to predict"
    if "tokens" not in spec.heads:
        return "its checkpoint has no head that predicts the next token"
    has_template = bool(checkpoint.tokenizer and checkpoint.tokenizer.chat_template)
    if task == "chat" and not has_template and checkpoint.family == "deepseek_v41":  # whose makers format chats in code
        return (
            "its checkpoint has no chat template, and it reads no images here. Put a chat_template.jinja in its "
            "folder, or give `generate` a text that is already in its chat format"
        )
    if task == "chat" and not has_template:
        return "its checkpoint has no chat template, so it was not tuned on conversations (`generate` takes plain text)"
    if task in ("translate", "summarize") and not (has_source or has_template):
        return "it has no chat template, so it continues text rather than following an instruction"
    if task == "summarize" and checkpoint.family == "marian":
        return "it was trained only to translate"
    return None


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.tokenizer is None:
        raise TaskError(
            f"{checkpoint.source} has no tokenizer, so it cannot read or write text. "
            "Add the tokenizer's files to its folder, or work with token ids."
        )
    return checkpoint.tokenizer
