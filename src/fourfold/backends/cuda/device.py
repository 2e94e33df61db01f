"""One GPU as a model uses it: a stream of its own, pinned buffers in each direction, and CUDA graphs."""

from array import array
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fourfold.backends import gpu_memory
from fourfold.errors import Error

_OUTPUT_FLOATS = 2**24  # a larger result goes through ordinary memory
_TABLE_INTS = 2**18
_MOST_GRAPHS = 1024


class Device:
    def __init__(self, name: str) -> None:
        self.stream = torch.cuda.Stream(name)
        self.location = self.stream.device
        if torch.cuda.get_device_capability(self.location) < (8, 0):
            raise Error(
                f"The triton backend needs a GPU of compute capability 8.0 or later, which "
                f"{torch.cuda.get_device_name(self.location)} is not. Use the native one."
            )
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}  # None: seen once
        self._pool = torch.cuda.graph_pool_handle()  # steps never overlap, so their graphs share their memory
        with self.working("to start", "Free some of it."):
            self._output = torch.empty(_OUTPUT_FLOATS, dtype=torch.float32, pin_memory=True)
            self._allocate_tables(_TABLE_INTS)
        self._output_array = self._output.numpy()

    @contextmanager
    def working(self, purpose: str, fix: str) -> Iterator[None]:
        """Everything that touches the GPU runs inside this."""
        with gpu_memory.explaining(self.location, purpose, fix), torch.cuda.stream(self.stream):
            try:
                yield
            except torch.OutOfMemoryError:
                self.forget_graphs()
                raise

    def free_bytes(self) -> int:
        return gpu_memory.free_bytes(self.location)

    def upload(self, tables: "array[int]") -> Tensor:
        """Copy a step's tables to the one place where every graph reads them."""
        size = len(tables)
        self.stream.synchronize()  # a step that was interrupted may still be reading the pinned copy
        if size > len(self._staged_array):
            self._allocate_tables(2 * size)
        self._staged_array[:size] = tables
        self._tables[:size].copy_(self._staged[:size], non_blocking=True)
        return self._tables

    def run(
        self, launch: Callable[[], Tensor | None], key: Hashable | None, rows: int, width: int
    ) -> NDArray[np.float32]:
        """What `launch` computes, [rows, width]. Launches with equal keys are the same, so the second is recorded."""
        size = rows * width
        if size > _OUTPUT_FLOATS:
            result = launch()
            assert result is not None
            return result.cpu().numpy()

        def launch_and_fetch() -> None:
            if (result := launch()) is not None:
                self._output[:size].copy_(result.reshape(-1), non_blocking=True)

        if graph := self._graphs.get(key):
            graph.replay()
        else:
            # Even when about to record: this thread's first use of cuBLAS, or of a kernel, cannot be recorded.
            launch_and_fetch()
            if key is not None:
                self._remember(key, launch_and_fetch)
        self.stream.synchronize()
        return self._output_array[:size].reshape(rows, width)

    def forget_graphs(self) -> None:
        """They hold addresses, so they must go whenever a tensor that they use is moved or freed."""
        self._graphs.clear()
        self._pool = torch.cuda.graph_pool_handle()

    def _remember(self, key: Hashable, launch: Callable[[], None]) -> None:
        if key in self._graphs:
            try:
                self._graphs[key] = self._record(launch)
            except torch.OutOfMemoryError:  # the step itself has run
                self.forget_graphs()
        elif len(self._graphs) < _MOST_GRAPHS:
            self._graphs[key] = None
        else:
            self.forget_graphs()

    def _record(self, launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
        return graph

    def _allocate_tables(self, size: int) -> None:
        self.forget_graphs()
        self._tables = torch.empty(size, dtype=torch.int32, device=self.location)
        self._staged = torch.empty(size, dtype=torch.int32, pin_memory=True)
        self._staged_array = self._staged.numpy()
