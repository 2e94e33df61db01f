"""Generation options: the caller's, over the checkpoint's, over ours."""

import math
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

from fourfold.engine.inputs import is_integer, vocabulary
from fourfold.errors import CheckpointError, InputError, shown
from fourfold.families import Checkpoint

MAX_BEAMS = 256
MAX_SAMPLES = 1024
MAX_LOGPROBS = 100
_COLDEST = 1e-6  # a lower temperature is greedy
_LIBRARY_MAX_LENGTH = 20  # transformers' own default, which older configs were saved with


@dataclass(slots=True)
class Options:
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    n: int = 1
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    no_repeat_ngram_size: int = 0
    logprobs: int | None = None  # how many alternatives to give with each token's
    json_schema: Mapping[str, Any] | str | None = None
    cache_salt: str | None = None  # prefixes are shared only among prompts with the same

    # What only a checkpoint or a task sets.
    max_new_tokens: int | None = None  # unlike max_tokens, these two give way to the context
    max_length: int | None = None  # counts the decoder's prompt, as min_length does
    min_length: int = 0
    fallback_tokens: int = 256  # the limit when nobody states one
    encoder_no_repeat_ngram_size: int = 0
    do_sample: bool = False
    renormalize_logits: bool = False
    start: int | None = None
    end: frozenset[int] = frozenset()
    forced_first: int | None = None
    forced_last: int | None = None
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    bad_endings: list[list[int]] = field(default_factory=list)  # of two or more tokens


Check = tuple[str, Callable[[Any], Any]]  # what a value must be, and its plain form or else None


def _whole(low: int, high: int = sys.maxsize) -> Check:
    bounds = f"from {low} to {high}" if high < sys.maxsize else f"of at least {low}"
    return f"a whole number {bounds}", lambda value: int(value) if is_integer(value) and low <= value <= high else None


def _number(bounds: str, within: Callable[[Any], bool]) -> Check:
    def plain(value: Any) -> float | None:
        return float(value) if isinstance(value, Real) and not isinstance(value, bool) and within(value) else None

    return f"a number {bounds}", plain


def _stop_strings(value: Any) -> tuple[str, ...] | None:
    strings = (value,) if isinstance(value, str) else value
    valid = isinstance(strings, list | tuple) and all(isinstance(string, str) and string for string in strings)
    return tuple(strings) if valid else None


def _is_token_id(key: Any) -> bool:
    return bool(re.fullmatch("[0-9]{1,9}", key)) if isinstance(key, str) else is_integer(key) and 0 <= key < 10**9


def _biases(value: Any) -> dict[int, float] | None:
    """Ids may be written as text, since JSON has no other keys."""
    if not isinstance(value, Mapping) or not all(map(_is_token_id, value)):
        return None
    _, plain = _number("", lambda bias: -100 <= bias <= 100)
    biases = {int(token): plain(bias) for token, bias in value.items()}
    return None if None in biases.values() else biases


_FLAG: Check = "true or false", lambda value: bool(value) if value in (True, False) else None
_OPTIONS: dict[str, Check] = {
    "max_tokens": _whole(1),
    "min_tokens": _whole(0),
    "temperature": _number("from 0 (greedy) to 1e9", lambda value: 0 <= value <= 1e9),
    "top_k": _whole(0),
    "top_p": _number("from 0 to 1", lambda value: 0 <= value <= 1),
    "min_p": _number("from 0 to 1", lambda value: 0 <= value <= 1),
    "seed": ("a whole number", lambda value: int(value) if is_integer(value) else None),
    "stop": ("a string or a list of strings, none of them empty", _stop_strings),
    "n": _whole(1, MAX_SAMPLES),
    "beams": _whole(1, MAX_BEAMS),
    "length_penalty": _number("from -50 to 50", lambda value: -50 <= value <= 50),
    "early_stopping": (
        "True, False or 'never'",
        lambda value: value if isinstance(value, bool | str) and value in (True, False, "never") else None,
    ),
    "repetition_penalty": _number("from 1e-9 to 1e9 (1 is none)", lambda value: 1e-9 <= value <= 1e9),
    "frequency_penalty": _number("from -2 to 2", lambda value: -2 <= value <= 2),
    "presence_penalty": _number("from -2 to 2", lambda value: -2 <= value <= 2),
    "logit_bias": ("a dict from token ids to numbers from -100 to 100", _biases),
    "no_repeat_ngram_size": _whole(0),
    "logprobs": _whole(0, MAX_LOGPROBS),
    "json_schema": (
        "a JSON schema, as a dict or as text",
        lambda value: value if isinstance(value, Mapping | str) else None,
    ),
    "cache_salt": ("a string", lambda value: value if isinstance(value, str) else None),
}

# transformers' names for our options.
_OURS = {
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_length": "min_tokens",
    "num_beams": "beams",
    "num_return_sequences": "n",
    "stop_strings": "stop",
    "do_sample": "temperature",
}

# The checkpoint's settings that need only a check: the field that each fills, and that check.
_SETTINGS: dict[str, tuple[str, Check]] = {
    **{name: (name, _OPTIONS[name]) for name in ("temperature", "top_k", "top_p", "min_p", "length_penalty")},
    **{name: (name, _OPTIONS[name]) for name in ("early_stopping", "repetition_penalty", "no_repeat_ngram_size")},
    **{
        name: (_OURS[name], _OPTIONS[_OURS[name]])
        for name in ("min_new_tokens", "num_beams", "num_return_sequences", "stop_strings")
    },
    **{name: (name, _whole(0)) for name in ("max_length", "min_length", "encoder_no_repeat_ngram_size")},
    "max_new_tokens": ("max_new_tokens", _whole(1)),
    **{name: (name, _FLAG) for name in ("do_sample", "renormalize_logits")},
}

# The settings that we do not implement: the value at which each does nothing, and the search that it would change.
_UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "typical_p": (1, "sampling"),
    "epsilon_cutoff": (0, "sampling"),
    "eta_cutoff": (0, "sampling"),
    "top_h": (None, "sampling"),
    "num_beam_groups": (1, "beams"),
    "diversity_penalty": (0, "beams"),
    "penalty_alpha": (0, "greedy"),
    "encoder_repetition_penalty": (1, "any"),
    "guidance_scale": (1, "any"),
    "token_healing": (False, "any"),
    **dict.fromkeys(("sequence_bias", "force_words_ids", "constraints", "forced_decoder_ids"), ([], "any")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers"), (None, "any")),
    "max_time": (None, "any"),
}


def resolve(checkpoint: Checkpoint, given: Mapping[str, Any], task: Mapping[str, Any] | None = None) -> Options:
    """Merge and check. `task` holds the checkpoint's settings for one task. An option that is None is not given."""
    stated = {name: value for name, value in {**checkpoint.generation, **(task or {})}.items() if value is not None}
    asked = _checked(given)
    options = Options(**_defaults(checkpoint, stated) | asked)
    if "min_tokens" in asked or "min_new_tokens" in stated:
        options.min_length = 0
    if options.max_length == _LIBRARY_MAX_LENGTH:
        options.max_length = None
    if asked.get("min_tokens", 0) > asked.get("max_tokens", math.inf):
        raise InputError(f"min_tokens ({options.min_tokens}) exceeds max_tokens ({options.max_tokens}). Change either.")
    search = _choose_search(checkpoint, options, asked)
    for name in stated.keys() & _UNSUPPORTED.keys():
        neutral, changes = _UNSUPPORTED[name]
        if stated[name] != neutral and changes in (search, "any"):
            raise CheckpointError(
                f"{checkpoint.source} sets {name}={shown(stated[name])}, which changes its output and is not "
                "supported. To generate without it, remove it from generation_config.json or config.json."
            )
    _read_token_ids(checkpoint, options, stated)
    return options


def start_token(checkpoint: Checkpoint) -> int:
    """The first input of an encoder-decoder's decoder."""
    token = checkpoint.generation.get("decoder_start_token_id")
    token = checkpoint.generation.get("bos_token_id") if token is None else token
    count = vocabulary(checkpoint.spec, checkpoint.spec.decoder)
    if type(token) is not int or not 0 <= token < count:
        raise _bad_setting(checkpoint, "decoder_start_token_id", token, f"a token id below {count}")
    return token


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    asked = {}
    for name, value in given.items():
        if name not in _OPTIONS:
            fix = f"Use {_OURS[name]}." if name in _OURS else f"The options are {', '.join(_OPTIONS)}."
            raise InputError(f"There is no generation option called {name!r}. {fix}")
        if name == "logprobs" and isinstance(value, bool):
            value = 0 if value else None
        if value is not None:
            description, plain = _OPTIONS[name]
            asked[name] = plain(value)
            if asked[name] is None:
                raise InputError(f"{name} must be {description}, not {shown(value)}.")
    return asked


def _defaults(checkpoint: Checkpoint, stated: dict[str, Any]) -> dict[str, Any]:
    defaults = {"temperature": 1.0}
    for name in stated.keys() & _SETTINGS.keys():
        ours, (description, plain) = _SETTINGS[name]
        defaults[ours] = plain(stated[name])
        if defaults[ours] is None:
            raise _bad_setting(checkpoint, name, stated[name], description)
    return defaults


def _choose_search(checkpoint: Checkpoint, options: Options, asked: dict[str, Any]) -> str:
    """A caller who asks for a temperature or for beams gets that search, whichever the checkpoint prefers."""
    asks_temperature = bool(asked.keys() & {"temperature", "top_k", "top_p", "min_p"})
    samples = asks_temperature or (options.do_sample and asked.get("beams", 1) == 1)
    if not samples or options.temperature < _COLDEST or options.top_k == 1 or not options.top_p:
        options.temperature = 0.0
    if asks_temperature and "beams" not in asked:
        options.beams = 1
    if options.beams == 1:
        return "sampling" if options.temperature else "greedy"
    if options.temperature and "beams" in asked:
        raise InputError("Beam search does not sample. Give either beams, or temperature, top_k, top_p and min_p.")
    if options.temperature:
        raise CheckpointError(
            f"{checkpoint.source} sets do_sample with num_beams={options.beams}, and beam sampling is not supported. "
            f"Choose one: beams={options.beams}, or a temperature."
        )
    if options.n > options.beams:
        raise InputError(f"n ({options.n}) exceeds beams ({options.beams}). Raise beams, or sample with a temperature.")
    return "beams"


def _read_token_ids(checkpoint: Checkpoint, options: Options, stated: dict[str, Any]) -> None:
    count = checkpoint.spec.heads["tokens"].layers[-1].width

    def ids(name: str, value: Any) -> list[int]:
        """An id past the vocabulary can never be chosen, so a rule about it is already kept."""
        listed = value if isinstance(value, list) else [value]
        if not all(map(is_integer, listed)):
            raise _bad_setting(checkpoint, name, value, "a token id or a list of them")
        return [token for token in listed if 0 <= token < count]

    def one(name: str) -> int | None:
        if name not in stated:
            return None
        if valid := ids(name, stated[name]):
            return min(valid)
        raise _bad_setting(checkpoint, name, stated[name], f"a token id below {count}")

    if (highest := max(options.logit_bias, default=0)) >= count:
        raise InputError(f"logit_bias must name token ids below {count}, not {highest}.")
    options.end = frozenset(ids("eos_token_id", stated.get("eos_token_id", [])))
    options.forced_first, options.forced_last = one("forced_bos_token_id"), one("forced_eos_token_id")
    if options.forced_first is not None and (tokenizer := checkpoint.tokenizer):  # or every text would end at once
        name = tokenizer.backend.id_to_token(options.forced_first)
        options.stop = tuple(stop for stop in options.stop if stop != name)
    if checkpoint.spec.architecture == "encoder-decoder":
        options.start = start_token(checkpoint)
    words = stated.get("bad_words_ids", [])
    if not isinstance(words, list) or not all(isinstance(word, list) for word in words):
        raise _bad_setting(checkpoint, "bad_words_ids", words, "a list of lists of token ids")
    words = [word for word in words if ids("bad_words_ids", word) == word]
    singles = [word[0] for word in words if len(word) == 1 and word[0] not in options.end]
    options.suppressed = (*ids("suppress_tokens", stated.get("suppress_tokens", [])), *singles)
    options.suppressed_first = tuple(ids("begin_suppress_tokens", stated.get("begin_suppress_tokens", [])))
    options.bad_endings = [word for word in words if len(word) > 1]


def _bad_setting(checkpoint: Checkpoint, name: str, value: Any, description: str) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint.source} has {name}={shown(value)}, which must be {description}. "
        "Correct it in generation_config.json or config.json."
    )
