"""Reaching a cluster, and how many copies of a model fit on it."""

import logging
import os
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private.services import get_ray_address_from_environment
from ray._private.state import available_resources_per_node

from fourfold.errors import Error, InputError
from fourfold.tasks import arguments

log = logging.getLogger("fourfold")

_USUAL_PORT, _CONNECT_SECONDS = 6379, 10
_RELEASE_SECONDS = 15  # for a job that has just ended to give back its cores
_MOST_THREADS = 4  # by default. Several small copies do more than one large one, since their threads wait less

Node = Mapping[str, float]  # its resources, by Ray's names


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A cluster is never started here: who may reach one is its owner's decision."""
    try:
        if address == "auto":  # which may be the address that a stopped cluster left behind
            address = get_ray_address_from_environment(address, None)
        where = urlsplit(address if "//" in address else f"//{address}")
        if address == "local" or not where.hostname:
            raise ValueError("it must be HOST:PORT or auto")
        # Ray itself would go on trying for many minutes.
        socket.create_connection((where.hostname, where.port or _USUAL_PORT), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise Error(
            f"Cannot reach a Ray cluster at {address!r} ({error}). Start one with `ray start --head`."
        ) from None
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
    count = None if count is None else arguments.count("The number of copies", count)
    wanted = _place_on([node["Resources"] for node in ray.nodes() if node["Alive"]], count, loading, spare_cores)
    # A copy whose cores another job holds would wait for as long as that job runs.
    deadline, told = time.monotonic() + _RELEASE_SECONDS, False
    while _room(free := available_resources_per_node().values(), wanted.resources) < wanted.count:
        if time.monotonic() > deadline:
            return _place_on(free, count, loading, spare_cores)
        if not told:
            log.info("Other jobs hold some of the Ray cluster. Waiting up to %d seconds for them.", _RELEASE_SECONDS)
            told = True
        time.sleep(0.2)
    return wanted


def _place_on(nodes: Iterable[Node], count: int | None, loading: Mapping[str, Any], spare_cores: int) -> Placement:
    nodes = [node for node in nodes if node.get("CPU", 0) >= 1]
    if not nodes:
        raise Error("The Ray cluster has no free core. End another job, or add a node with `ray start --address`.")
    gpus = int(str(loading.get("device")).startswith("cuda"))
    cores = sum(int(node["CPU"]) for node in nodes) - spare_cores
    usual = max(1, min(_MOST_THREADS, cores // (count or 1), *(int(node["CPU"]) for node in nodes)))
    threads = arguments.count("threads", usual if loading.get("threads") is None else loading["threads"])
    resources = {"num_cpus": threads, "num_gpus": gpus}
    if (count or 1) > (room := _room(nodes, resources)):
        each = f"{threads} threads" + " and a GPU" * gpus
        raise InputError(f"The Ray cluster has room for {room} copies with {each}, not {count or 1}. Ask for less.")
    settings = portable_options(loading) | {"threads": threads, "device": "cuda" if gpus else "cpu"}
    return Placement(count or max(1, min(room, cores // threads)), resources, settings)


def _room(nodes: Iterable[Node], resources: Mapping[str, int]) -> int:
    """How many copies fit, when each takes these resources."""
    needs = {name: count for name in ("CPU", "GPU") if (count := resources[f"num_{name.lower()}s"])}
    return sum(int(min(node.get(name, 0) // count for name, count in needs.items())) for node in nodes)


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
    if isinstance(source, os.PathLike) or (isinstance(source, str) and os.path.isdir(os.path.expanduser(source))):
        return str(Path(os.path.expanduser(source)).absolute())
    return source
