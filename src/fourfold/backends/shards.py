"""A model's experts and Engram tables, shared out among the processes that `torchrun` started.

The first process runs the model. At each of those two ops it sends its input to all the others, each works out what its
own share of the weights adds, and the sum comes back. The others hold nothing else: no other weights, and no cache.
"""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from fourfold import storage
from fourfold.errors import InputError
from fourfold.model import Transformer, ops
from fourfold.model.deepseek.engram import Engram, addresses
from fourfold.model.deepseek.router import RoutedExperts
from fourfold.model.projection import decoded

_IDLE = timedelta(days=365)  # a server may have no request for a long time
_STOP = -1
_joined: list["Shards"] = []


def share(count: int, rank: int, size: int) -> range:
    """The experts, or the rows of a table, that one process holds."""
    return range(count * rank // size, count * (rank + 1) // size)


class Shards:
    def __init__(self, model: Transformer, device: str, identity: object) -> None:
        """`identity` is whatever the processes must agree on."""
        self.modules = [module for module in model.modules() if isinstance(module, RoutedExperts | Engram)]
        if "RANK" not in os.environ and not distributed.is_initialized():
            raise InputError("shard needs several processes. Start them with torchrun, or leave it out.")
        if _joined:
            raise InputError("The other processes already hold a model's shards. Load only one with shard.")
        self.device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
            atexit.register(distributed.destroy_process_group)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._orders = distributed.new_group(backend="gloo", timeout=_IDLE)
        self._numbers = {
            id(each.table if isinstance(each, Engram) else each.gate): n for n, each in enumerate(self.modules)
        }
        self._interrupted = False
        mine = torch.tensor([int(storage.digest(identity)[:15], 16)])
        theirs = [torch.empty_like(mine) for _ in range(self.size)]
        distributed.all_gather(theirs, mine, self._orders)
        if any(each != mine for each in theirs):
            raise InputError("The processes were given different models or precisions. Start them all alike.")
        _joined.append(self)
        if self.rank == 0:
            atexit.register(self._stop)

    def run(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In the first process, stands in for every op."""
        if op.__name__ == "experts":
            x, routes, gate, *_ = args
            return self._ask(self._numbers[id(gate)], torch.cat([x, routes], dim=1))
        if op.__name__ == "engram_rows":
            table, *rest = args
            return self._ask(self._numbers[id(table)], addresses(*rest))
        return op(*args, **kwargs)

    @torch.no_grad()
    def hold(self) -> None:
        """In any other process, do as the first asks until it ends."""
        while (order := self._order())[0] != _STOP:
            module = self.modules[order[0]]
            dtype = torch.int64 if isinstance(module, Engram) else torch.float32
            self._together(module, torch.empty(order[1:], dtype=dtype, device=self.device))

    def _ask(self, number: int, inputs: Tensor) -> Tensor:
        if self._interrupted:
            raise InputError("A step was interrupted while the processes were exchanging data. Start them again.")
        if not len(inputs):
            return self._part(self.modules[number], inputs)
        self._interrupted = True
        self._order(number, *inputs.shape)
        result = self._together(self.modules[number], inputs)
        self._interrupted = False
        return result

    def _stop(self) -> None:
        if distributed.is_initialized() and not self._interrupted:
            self._order(_STOP)

    def _order(self, number: int = 0, rows: int = 0, columns: int = 0) -> list[int]:
        order = torch.tensor([number, rows, columns])
        distributed.broadcast(order, 0, self._orders)
        return order.tolist()

    def _together(self, module: RoutedExperts | Engram, inputs: Tensor) -> Tensor:
        distributed.broadcast(inputs, 0)
        total = self._part(module, inputs).contiguous()
        distributed.reduce(total, 0)
        return total

    def _part(self, module: RoutedExperts | Engram, inputs: Tensor) -> Tensor:
        def held(numbers: Tensor, weight: Tensor) -> Tensor:
            own = share(len(weight), self.rank, self.size)
            return (numbers >= own.start) & (numbers < own.stop)

        if isinstance(module, Engram):
            here = held(inputs, module.table)
            rows = torch.zeros(*inputs.shape, module.table.shape[1], device=self.device)
            rows[here] = decoded(module.table, inputs[here], self.device)
            return rows.flatten(1)
        spec = module.spec
        x, chosen, shares = inputs.split([module.gate.shape[2], spec.router.active, spec.router.active], dim=1)
        routes = torch.cat([chosen.masked_fill(~held(chosen, module.gate), -1), shares], dim=1)
        return ops.OPS["experts"](x, routes, module.gate, module.up, module.down, spec.activation, spec.limit)
