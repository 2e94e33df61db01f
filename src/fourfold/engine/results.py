"""What generation gives back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model itself, before any penalty, temperature or cut-off."""

    token_id: int
    text: str
    logprob: float
    top: tuple["TokenLogprob", ...] = ()  # the likeliest tokens at this position, best first


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]  # the new tokens, with the one that ended them
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int = field(default=0, compare=False)  # a hit changes no result
    logprobs: list[TokenLogprob] | None = None  # one for each token, if they were asked for
