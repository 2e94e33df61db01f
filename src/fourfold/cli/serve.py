"""`fourfold serve`: its options, turned into the server's settings."""

from __future__ import annotations

import os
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
    "[MODEL:]NAME=FOLDER serves a LoRA adapter as the model NAME. May be repeated. FOLDER alone is for all.",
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
    from fourfold.server.catalog import split_name

    variable = os.environ.get("FOURFOLD_API_KEY")
    keys = given.get("api_key", [] if variable is None else variable.split(","))
    limits = {field.name: given[field.name] for field in fields(server.Settings) if field.name in given}
    settings = server.Settings(keys, given.get("allow_host", ()), **limits)
    names, loading, adapters = [split_name(text)[0] for text in given["models"]], chosen(_LOAD, given), {}
    for text in given.get("adapter", ()):
        label, folder = split_name(text)
        base, _, name = ("", "", "") if label == text else label.rpartition(":")
        if not base and len(names) > 1:
            raise InputError(f"Say which model the adapter {folder} is for, as --adapter {names[0]}:NAME={folder}.")
        if name in adapters or (not name and "adapter" in loading):
            raise InputError("Give each adapter a name of its own, as --adapter NAME=FOLDER.")
        if name:
            adapters[name] = base or names[0], folder
        else:
            loading["adapter"] = folder
    if "shard" in given and os.environ.get("RANK", "0") != "0":  # which holds its share, and must not take the port
        server.load_models(given["models"], **loading)
    with server.bind(settings, **chosen(_LISTENING, given)) as listener, ExitStack() as stack:
        if "ray" in given:
            from fourfold.cluster import placement, replicated

            stack.enter_context(placement.connected(given["ray"]))
            app = stack.enter_context(replicated(given["models"], given.get("replicas"), settings, adapters, **loading))
        else:
            app = server.create_app(server.load_models(given["models"], **loading), settings, adapters)
        server.serve(app, listener, given.get("drain_seconds", server.DRAIN_SECONDS))
    return 0
