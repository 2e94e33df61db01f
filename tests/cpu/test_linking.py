import subprocess
import sys

_FRAGMENTED = """
import ctypes, mmap
from fourfold.backends.cpu import compiler, target
from fourfold.backends.cpu.kernels import rowwise

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p

def take(size):
    return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

code, kept = compiler.object_code(rowwise.activate, target.host(), activation="gelu", gated=False), []
for _ in range(3000):
    take(mmap.PAGESIZE)
for number in range(60):
    for index, hole in enumerate([take(2**33) + 2**32 for _ in range(3)]):
        libc.munmap(ctypes.c_void_p(hole), mmap.PAGESIZE * (1 + number // 4**index % 4))
    library = compiler.binding.JITLibraryBuilder().add_object_img(code).add_current_process()
    kept.append(library.export_symbol("kernel").link(compiler._linker(), str(number)))
print(len({library["kernel"] for library in kept}))
"""


def test_kernels_link_when_the_free_pages_lie_gigabytes_apart():
    """As they do in a process that has mapped Ray's object store, or a large model."""
    done = subprocess.run([sys.executable, "-c", _FRAGMENTED], capture_output=True, text=True)
    assert done.stdout == "60\n", done.stderr
