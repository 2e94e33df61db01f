"""One scheduler for every architecture and task: batching, the paged KV cache, sampling and beams."""

from fourfold.engine.core import Engine
from fourfold.engine.inputs import Input
from fourfold.engine.results import Generation, TokenLogprob
from fourfold.engine.stream import Stream
from fourfold.engine.usage import Usage

__all__ = ["Engine", "Generation", "Input", "Stream", "TokenLogprob", "Usage"]
