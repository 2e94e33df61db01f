"""`fourfold serve`: its options, turned into the server's settings."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

from fourfold.cli import options
from fourfold.cli.options import Option, chosen, count, group, integer
from fourfold.errors import InputError

HELP = (
    "Serve models over HTTP, with OpenAI's routes and one for each other task.\n\n"
    "Open the address in a browser to try them."
)
USAGE = "[NAME=]MODEL... [OPTIONS]"

_MODELS = Option(
    "models", "A Hugging Face name or a folder. Requests use it, or NAME.", "[NAME=]MODEL", form="arguments"
)
_ADAPTER = Option(
    "adapter",
    "[MODEL:]NAME=FOLDER serves a LoRA adapter as the model NAME. May be repeated. "
    "A bare FOLDER is for every request to the only model.",
    "VALUE",
    form="repeated",
)
_LISTENING = group(
    "Listening",
    Option("host", "Default: 127.0.0.1. Any but a loopback address needs a key, or --no-auth.", "ADDRESS"),
    Option("port", "Default: 8000. 0 takes any free one.", "N", integer),
    Option("no_auth", "Let anyone who can reach --host use the server.", form="flag"),
)
_ACCESS = group(
    "Listening",
    Option(
        "api_key",
        "Every route but /health then needs it. May be repeated. Or set FOURFOLD_API_KEY.",
        "KEY",
        form="repeated",
    ),
    Option(
        "allow_host",
        "A name that a server with no key answers to, besides localhost. May be repeated.",
        "NAME",
        form="repeated",
    ),
    Option("drain_seconds", "How long requests may run on after SIGTERM. Default: 30.", "N", count),
)
_LIMITS = group(
    "Limits",
    Option("max_body_bytes", "Default: 4194304.", "N", count),
    Option("max_inputs", "Texts, documents, messages or choices in one request. Default: 2048.", "N", count),
    Option("max_request_tokens", "Read and written for one request. Default: 300000.", "N", count),
    Option("max_requests", "Running or waiting, for each model. Default: 256.", "N", count),
    Option("prompt_chunk", "The most prompt tokens in a step while others are decoding. Default: 128.", "N", count),
)
_LOAD = tuple(option for option in options.LOAD if option.name != "adapter")
_CLUSTER = group(
    "Cluster",
    Option("ray", "Run replicas on a Ray cluster that is already up: its address, or auto.", "ADDRESS"),
    Option("replicas", "How many, each with --threads cores. Default: all that fit.", "N", count),
)
_LOGGING = group(
    "Output",
    Option("log_requests", "A line for each request, with none of its text.", form="flag"),
    Option("quiet", "Show no notices.", form="flag", short="q"),
)
OPTIONS = (_MODELS, _ADAPTER, *_LISTENING, *_ACCESS, *_LIMITS, *_LOAD, *_CLUSTER, *_LOGGING)


def run_serve(given: dict[str, Any]) -> int:
    if "models" not in given:
        raise InputError("Name at least one model, as in: fourfold serve HuggingFaceTB/SmolLM2-135M-Instruct")
    if "replicas" in given and "ray" not in given:
        raise InputError("--replicas run on a Ray cluster. Name it with --ray. One process already uses every core.")
    from fourfold import server

    variable = os.environ.get("FOURFOLD_API_KEY")
    keys = given.get("api_key", [] if variable is None else variable.split(","))
    limits = {field.name: given[field.name] for field in fields(server.Settings) if field.name in given}
    settings = server.Settings(keys, given.get("allow_host", ()), **limits)
    adapters, default = _adapters(given.get("adapter", ()), given["models"])
    loading = chosen(_LOAD, given) | {"adapter": default}
    if "shard" in given and os.environ.get("RANK", "0") != "0":  # which holds its share, and must not take the port
        server.load_models(given["models"], **loading)
    with server.bind(settings, **chosen(_LISTENING, given)) as listener, ExitStack() as stack:
        if "ray" in given:
            from fourfold.cluster import placement, replicated

            logging.getLogger("ray.serve").setLevel(logging.ERROR)  # it reports each step of a deployment
            stack.enter_context(placement.connected(given["ray"]))
            app = stack.enter_context(replicated(given["models"], given.get("replicas"), settings, adapters, **loading))
        else:
            app = server.create_app(server.load_models(given["models"], **loading), settings, adapters)
        server.serve(app, listener, given.get("drain_seconds", server.DRAIN_SECONDS))
    return 0


def _adapters(texts: Sequence[str], models: Sequence[str]) -> tuple[dict[str, tuple[str, str]], str | None]:
    """Each named adapter's model and folder, and the folder of the one with no name."""
    from fourfold.server.catalog import by_name, split_name

    first, *others = by_name(models)
    adapters = {}
    for text in texts:
        label, folder = split_name(text)
        base, _, name = ("", "", "") if label == text else label.rpartition(":")
        if others and not (base and name):
            raise InputError(f"Say which model the adapter {folder} is for, as --adapter {first}:NAME={folder}.")
        if name in adapters:
            raise InputError("Give each adapter a name of its own, as --adapter NAME=FOLDER.")
        adapters[name] = base or first, folder
    _, default = adapters.pop("", (first, None))
    return adapters, default
