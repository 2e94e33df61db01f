"""Reaching a cluster, and how many copies of a model fit on it."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray

from fourfold.errors import Error, InputError
from fourfold.tasks import arguments

_USUAL_PORT, _CONNECT_SECONDS = 6379, 10
_MOST_THREADS = 4  # by default. Several small copies do more than one large one, since their threads wait less


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A cluster is never started here: who may reach one is its owner's decision."""
    if address == "local":
        raise InputError("--ray names a cluster that is already up. Start one with `ray start --head`, then use auto.")
    try:
        if address != "auto":  # Ray itself would go on trying for many minutes
            where = urlsplit(address if "//" in address else f"//{address}")
            socket.create_connection((where.hostname, where.port or _USUAL_PORT), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise Error(f"Cannot reach a Ray cluster at {address} ({error}). Start one with `ray start --head`.") from None
    try:
        yield
    finally:
        ray.shutdown()


@dataclass(frozen=True)
class Placement:
    count: int
    resources: dict[str, int]  # for each copy, as Ray's options
    loading: dict[str, Any]  # the options of `load`, as they read on any machine


def place(count: int | None, loading: Mapping[str, Any], spare_cores: int = 0) -> Placement:
    """A copy takes a GPU if `device` asks for one. `spare_cores` are left for other work, where they can be."""
    if loading.get("shard"):
        raise InputError("shard spreads one model over the processes of torchrun, and Ray runs whole copies. Use one.")
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise Error("The Ray cluster has no node with a free core. Add one with `ray start --address`.")
    gpus = int(str(loading.get("device")).startswith("cuda"))
    cores = sum(int(node["CPU"]) for node in nodes) - spare_cores
    count = None if count is None else arguments.count("The number of copies", count)
    usual = max(1, min(_MOST_THREADS, cores // (count or 1), *(int(node["CPU"]) for node in nodes)))
    threads = arguments.count("threads", loading.get("threads") or usual)
    fit = sum(int(min(node["CPU"] // threads, node.get("GPU", 0) if gpus else node["CPU"])) for node in nodes)
    if (count or 1) > fit:
        each = f"{threads} threads" + " and a GPU" * gpus
        raise InputError(f"The Ray cluster has room for {fit} copies with {each}, not {count or 1}. Ask for less.")
    settings = portable_options(loading)
    settings |= {"threads": threads, "device": "cuda" if gpus else "cpu"}
    return Placement(count or max(1, min(fit, cores // threads)), {"num_cpus": threads, "num_gpus": gpus}, settings)


def portable_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """With the folders among them by their full paths."""
    changed = dict(options)
    for name, value in options.items():
        if name == "prefix_cache" and isinstance(value, str) and value:  # a folder even before it exists
            value = Path(value)
        if name in ("adapter", "prefix_cache") or (name == "speculate" and value not in ("lookup", "self")):
            changed[name] = portable(value)
    return changed


def portable(source: Any) -> Any:
    """A folder by its full path, since workers start elsewhere. A hub's name stays as it is."""
    is_folder = isinstance(source, os.PathLike) or (isinstance(source, str) and Path(source).expanduser().is_dir())
    return str(Path(source).expanduser().absolute()) if is_folder else source
