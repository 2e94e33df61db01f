"""A way for other processes to learn that this one has died, even by SIGKILL or with its machine."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import ActorDiedError


class _Lease:
    async def hold(self) -> None:
        await asyncio.Event().wait()


def take_lease() -> Any:
    """An actor that Ray restarts whatever befalls it, for as long as this process lives."""
    return ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Lease).remote()


def when_it_ends(lease: Any, action: Callable[[], object]) -> None:
    def watch() -> None:
        try:
            ray.get(lease.hold.remote())
        except ActorDiedError:
            action()

    threading.Thread(target=watch, name="fourfold-lease", daemon=True).start()
