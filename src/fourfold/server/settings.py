"""Who may call the server, and how much they may ask of it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from fourfold.errors import InputError
from fourfold.tasks import arguments

_KEY = re.compile(r"[!-~]+")  # what fits in a header


@dataclass(frozen=True)
class Settings:
    api_keys: Sequence[str] = field(default=(), repr=False)  # each has cached prefixes of its own
    allowed_hosts: Sequence[str] = ()  # names for a server with no key, besides localhost and addresses; "*" is any
    max_body_bytes: int = 4 * 2**20
    max_inputs: int = 2048  # texts, documents, messages or choices in one request
    max_request_tokens: int = 300_000  # read and written for one request
    max_requests: int = 256  # running or waiting, for each model
    prompt_chunk: int = 128  # the most prompt tokens in a step while others are decoding
    upload_seconds: float = 60.0  # for a body to arrive
    log_requests: bool = False

    def __post_init__(self) -> None:
        for name in ("api_keys", "allowed_hosts"):
            items, single = arguments.strings(getattr(self, name), f"Each of {name}")
            if single:
                raise InputError(f"{name} must be a list of strings, not one string.")
            object.__setattr__(self, name, tuple(items))
        if not all(map(_KEY.fullmatch, self.api_keys)):
            raise InputError("An API key must be one or more ASCII characters, with no spaces. Is its variable unset?")
        for name in ("max_body_bytes", "max_inputs", "max_request_tokens", "max_requests", "prompt_chunk"):
            arguments.count(name, getattr(self, name))
