"""Hugging Face configs, tensor names and tokenizers, translated to a spec and its weights."""

from fourfold.families.adapter import Adapter, open_adapter
from fourfold.families.checkpoint import Checkpoint, open_checkpoint, read_spec
from fourfold.families.sentence import Pipeline
from fourfold.families.tokenizer import Tokenizer

__all__ = ["Adapter", "Checkpoint", "Pipeline", "Tokenizer", "open_adapter", "open_checkpoint", "read_spec"]
