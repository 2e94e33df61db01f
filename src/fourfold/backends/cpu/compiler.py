"""Turns kernel functions into machine code, once for each processor: object files are kept on disk."""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite
from llvmlite import binding, ir

from fourfold import storage
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import ADDRESS, I64, VOID, current
from fourfold.backends.cpu.target import Target

# Every generated function takes two addresses of 64-bit words, and any keyword is a compile-time option.
Generator = Callable[..., None]
_lock = threading.Lock()
# A fork waits for any compiling thread, which would not exist in the child to finish.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_loaded: dict[tuple[Any, ...], Any] = {}


def address(generator: Generator, target: Target, **options: Any) -> int:
    """Where the compiled function is in this process. It stays there until the process ends."""
    identity = (generator.__module__, generator.__name__, target, *sorted(options.items()))
    with _lock:
        if identity not in _loaded:
            sources = storage.code_digest("backends/cpu", "batch.py", "spec/packing.py")
            key = storage.digest(identity, sources, llvmlite.__version__, binding.get_process_triple(), _tuning())
            path = storage.cached("kernels", key, lambda file: file.write(object_code(generator, target, **options)))
            library = binding.JITLibraryBuilder().add_object_img(path.read_bytes()).add_current_process()
            _loaded[identity] = library.export_symbol("kernel").link(_linker(), key)
        return _loaded[identity]["kernel"]


def object_code(generator: Generator, target: Target, **options: Any) -> bytes:
    _announce()
    module, machine = optimised(generator, target, **options)
    return machine.emit_object(module)


def optimised(generator: Generator, target: Target, **options: Any) -> tuple[binding.ModuleRef, binding.TargetMachine]:
    """The function's module and the machine to emit it with. The target need not be this processor."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    triple = binding.get_process_triple()
    native = triple.replace("arm64", "aarch64").startswith(target.machine)
    machine = binding.Target.from_triple(triple if native else f"{target.machine}-unknown-linux-gnu")
    machine = machine.create_target_machine(
        features=",".join(f"+{feature}" for feature in target.features), opt=3, reloc="pic", codemodel="small"
    )
    source = ir.Module()
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    function = ir.Function(source, ir.FunctionType(VOID, [ADDRESS, ADDRESS]), "kernel")
    builder = current.builder = ir.IRBuilder(function.append_basic_block())
    current.target = target
    builder.branch(body := function.append_basic_block())  # the entry block is kept for stack slots
    builder.position_at_end(body)
    generator(*(Pointer(argument, I64) for argument in function.args), **options)
    builder.ret_void()

    # llvmlite's builder has no way to write string attributes.
    attributes = (
        f'nounwind "no-builtins" "min-legal-vector-width"="512" "tune-cpu"="{_tuning() if native else "generic"}"'
    )
    head, brace, tail = str(source).partition("\n{\n")
    module = binding.parse_assembly(f"{head} {attributes}{brace}{tail}")
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False  # kernels do their own
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module, machine


@cache
def _tuning() -> str:
    return binding.get_host_cpu_name()


@cache
def _announce() -> None:
    storage.announce("Compiling kernels for this processor. Later runs reuse them.")


@cache
def _linker() -> binding.LLJIT:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # The older linker maps a kernel's code and constants apart, and aborts if they land over 2 GiB from each other.
    linker = binding.create_lljit_compiler(use_jit_link=True)
    linker._dispose = lambda: None  # idle threads may still be in its code while the interpreter shuts down
    return linker
