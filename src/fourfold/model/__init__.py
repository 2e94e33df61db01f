"""The one differentiable PyTorch model that every architecture and backend runs."""

from fourfold.model import deepseek, gemma, latent  # importing a mechanism registers its modules
from fourfold.model.cache import KVCache
from fourfold.model.transformer import Transformer

__all__ = ["KVCache", "Transformer", "deepseek", "gemma", "latent"]
