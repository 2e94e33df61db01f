"""The processes that share a run: this one alone, or those that `torchrun` started, with FSDP2 between them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from fourfold.backends.machine import cores
from fourfold.backends.threads import torch_threads
from fourfold.errors import TrainingError
from fourfold.model.transformer import Layer
from fourfold.tasks.devices import choose_device


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def has_bfloat16(self) -> bool:
        if self.device.type == "cuda":
            found = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            found = torch.cpu._is_avx512_bf16_supported()
        return self.total(found) == [self.size]

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def place(self, model: nn.Module) -> None:
        """Move the model to the device. With several processes each keeps a shard, and gathers a layer at a time."""
        if self.size == 1:
            model.to(self.device)
            return
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh, policy = init_device_mesh(self.device.type, (self.size,)), MixedPrecisionPolicy(cast_forward_inputs=False)
        for module in (*(each for each in model.modules() if isinstance(each, Layer)), model):
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)

    def total(self, *values: Tensor | float) -> list[float]:
        """Each value, summed over the processes."""
        sums = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=self.device) for value in values])
        if self.size > 1:
            distributed.all_reduce(sums)
        return sums.tolist()

    def gather(self, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
        """Whole, on the first process's CPU. All must call this, and the others get nothing."""
        whole = ((name, t.detach().full_tensor() if self.size > 1 else t.detach()) for name, t in tensors.items())
        return {name: tensor.cpu() for name, tensor in whole if self.leads}

    def fill(self, target: Any, whole: Tensor) -> None:
        if self.size > 1:
            from torch.distributed.tensor import distribute_tensor

            whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
        target.detach().copy_(whole)

    def lead(self, action: Callable[[], int | None]) -> int:
        """Have the first process do something. All wait for it and get its count, or stop if it fails."""
        result = -1
        try:
            result = (action() or 0) if self.leads else 0
        finally:
            (shared,) = self.total(result)
        if shared < 0:
            raise TrainingError("The first process has stopped. Its message gives the cause.")
        return int(shared)


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@contextmanager
def joined(device: str | None, threads: int | None) -> Iterator[World]:
    """Leaves PyTorch's threads, random state and current device as it found them."""
    chosen = torch.device(choose_device(device))
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ
    with ExitStack() as stack:
        if chosen.type == "cuda":
            if chosen.index is None:
                index = os.environ.get("LOCAL_RANK", 0) if launched else torch.cuda.current_device()
                chosen = torch.device(choose_device(f"cuda:{index}"))
            stack.enter_context(torch.cuda.device(chosen))
        stack.enter_context(torch.random.fork_rng([chosen] if chosen.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch_threads(threads or max(1, cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))))
        if launched:  # a layer that ends in a norm returns a view, but no op changes its input in place
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        if launched and not distributed.is_initialized():
            try:
                distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
            except (ValueError, distributed.DistError) as error:
                raise TrainingError(
                    f"WORLD_SIZE and RANK are set, but the other processes cannot be joined: {error}. Start them "
                    "with torchrun, or unset WORLD_SIZE to train alone."
                ) from error
            stack.callback(distributed.destroy_process_group)
        yield World(chosen, distributed.get_rank(), distributed.get_world_size()) if launched else World(chosen)
