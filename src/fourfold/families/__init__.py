"""Hugging Face configs, tensor names and tokenizers, translated to a spec and its weights."""

from fourfold.families.checkpoint import Adapter, Checkpoint, open_adapter, open_checkpoint

__all__ = ["Adapter", "Checkpoint", "open_adapter", "open_checkpoint"]
