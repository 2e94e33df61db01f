"""What takes a GPU's place when there is none: Triton's interpreter, or its compiler alone."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import torch

_patched = set()


class HostDevice:
    """It has no graphs, but checks what they rely on: that steps with equal keys launch the same kernels alike."""

    location = torch.device("cpu")
    launches = None

    def __init__(self, name):
        self.graphs = {}

    def working(self, purpose, fix):
        return nullcontext()

    def free_bytes(self):
        return 2**26

    def upload(self, tables):
        return torch.tensor(tables, dtype=torch.int32)

    def run(self, launch, key, rows, width):
        HostDevice.launches = launches = []
        with np.errstate(all="ignore"):
            result = launch()
        assert key is None or self.graphs.setdefault(key, launches) == launches
        assert (rows, width) == ((0, 0) if result is None else result.shape)
        return np.empty((0, 0), np.float32) if result is None else result.numpy()

    def forget_graphs(self):
        self.graphs.clear()


def _described(item):
    if isinstance(item, torch.Tensor):
        return item.dtype, item.storage_offset(), item.stride()
    return [_described(each) for each in item] if isinstance(item, tuple) else repr(item)


def _widened(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _use_the_host(monkeypatch, unwritten):
    plain_mm = torch.mm

    def mm(x, y, *dtype, **out):  # on a CPU, the result cannot be wider than the operands
        return plain_mm(x.float(), y.float(), **out) if dtype else plain_mm(x, y, **out)

    def empty(step, rows, width, dtype):
        return torch.full((rows, width), unwritten, dtype=dtype)

    monkeypatch.setattr("fourfold.backends.cuda.backend.Device", HostDevice)
    monkeypatch.setattr("fourfold.backends.cuda.step.Pass.empty", empty)
    monkeypatch.setattr("fourfold.tasks.devices._gpus", lambda: 1)
    monkeypatch.setattr(torch, "mm", mm)


def interpret(monkeypatch):
    """The interpreter holds a bfloat16 as an integer, truncates to it, and multiplies those integers. Mend that.

    It also patches the language anew for every launch and every call in it, which is most of its time. Once will do.
    """
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

    from fourfold.backends.cuda.kernels import linear

    tile = linear._tile
    cast, dot, call = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, GridExecutor.__call__

    patch, unrestored = interpreter._patch_lang, SimpleNamespace(restore=lambda: None)

    def as_float32(x):
        return TensorHandle(_widened(x.data), tl.float32) if x.dtype.scalar == tl.bfloat16 else x

    def cast_rounding(builder, x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, as_float32(x), dtype)
        rounded = torch.tensor(as_float32(x).data).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def wide_tile(rows, weight):  # its time goes by the number of programs. Large matrices keep their real tiles
        return tile(rows, weight)._replace(**{"outputs": 512, "rows": 64} if weight.inputs < 1024 else {})

    def patch_once(function):
        if function.__module__ not in _patched:
            _patched.add(function.__module__)
            patch(function)
        return unrestored

    def noted(executor, *arguments, **options):
        if HostDevice.launches is not None:
            HostDevice.launches.append((executor.fn.__name__, executor.grid, _described(arguments), options))
        return call(executor, *arguments, **options)

    _use_the_host(monkeypatch, torch.nan)  # so that whatever reads a row that nothing wrote is found out
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast_rounding)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda b, x, y, *r: dot(b, as_float32(x), as_float32(y), *r))
    monkeypatch.setattr(linear, "_tile", wide_tile)
    monkeypatch.setattr(GridExecutor, "__call__", noted)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)


def only_compile(monkeypatch, capability):
    """From now on a launch compiles its kernel to machine code and runs nothing. Gives the list of those kernels."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    compiled, run = [], JITFunction.run
    absent = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def warm_up(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True, "launch_pdl": capability >= 90}))

    _use_the_host(monkeypatch, 0)
    monkeypatch.setattr(driver, "_active", absent)
    monkeypatch.setattr(JITFunction, "run", warm_up)
    return compiled
