"""A small language for kernels, embedded in Python: running a kernel function writes its LLVM IR.

Python's own `for` and `if` act at generation time, so they unroll and specialise. `loop`, `when` and `cases` are
the control flow of the generated code. Arithmetic is exactly as written: LLVM is never allowed to reorder it.
"""
