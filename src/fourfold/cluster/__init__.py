"""Past one machine, on a Ray cluster: tasks over Ray Data, and replicas of the server under Ray Serve."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from fourfold.errors import Error

if find_spec("ray") is None:
    raise Error("Running on a cluster needs Ray. Install it with: pip install 'fourfold[ray]'")

if TYPE_CHECKING:
    from fourfold.cluster.data import map_task
    from fourfold.cluster.front import replicated

__all__ = ["map_task", "replicated"]


def __getattr__(name: str) -> object:
    """Ray Data and Ray Serve each take seconds to import, and a job needs one at most."""
    if name not in __all__:
        raise AttributeError(f"module 'fourfold.cluster' has no attribute {name!r}")
    return getattr(import_module("fourfold.cluster.data" if name == "map_task" else "fourfold.cluster.front"), name)
