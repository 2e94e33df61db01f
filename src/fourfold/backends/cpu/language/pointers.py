"""Memory in generated code."""

from __future__ import annotations

from llvmlite import ir

from fourfold.backends.cpu.language.values import (
    ADDRESS,
    I32,
    I64,
    VOID,
    Index,
    Operand,
    Value,
    call,
    current,
    is_float,
    shaped,
    suffix,
    value,
    zeros,
)


class Pointer:
    """An address of elements of one type. Offsets count elements, and nothing is checked."""

    def __init__(self, address: Value | ir.Value, element: ir.Type) -> None:
        self.raw = current.builder.inttoptr(address.raw, ADDRESS) if isinstance(address, Value) else address
        self.element = element

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(current.builder.gep(self.raw, [value(offset).raw], source_etype=self.element), self.element)

    def __getitem__(self, index: Index) -> Value:
        """One element. Integers are widened to 64 bits, the one size that indices have."""
        loaded = (self + index).load(1)
        return loaded if is_float(self.element) else loaded.to(I64)

    def unsigned(self, index: Index) -> Value:
        return (self + index).load(1).to(I64, signed=False)

    def __setitem__(self, index: Index, new: Operand) -> None:
        (self + index).store(value(new).to(self.element))

    def view(self, element: ir.Type) -> Pointer:
        return Pointer(self.raw, element)

    def held(self) -> Pointer:
        """The same address in a register of its own, which LLVM will not work out again from its parts."""
        signature = ir.FunctionType(ADDRESS, [ADDRESS])
        return Pointer(current.builder.asm(signature, "", "=r,0", [self.raw], side_effect=False), self.element)

    @property
    def address(self) -> Value:
        return Value(current.builder.ptrtoint(self.raw, I64))

    def load(self, lanes: int, mask: Value | None = None) -> Value:
        """A vector. Lanes outside the mask are not read, and are zero."""
        kind = shaped(self.element, lanes)
        if mask is None:
            return Value(current.builder.load(self.raw, typ=kind, align=1))
        return call(f"llvm.masked.load.{suffix(kind)}.p0", kind, self, Value(I32(1)), mask, zeros(self.element, lanes))

    def store(self, new: Value, mask: Value | None = None) -> None:
        if mask is None:
            current.builder.store(new.raw, self.raw, align=1)
        else:
            call(f"llvm.masked.store.{suffix(new.raw.type)}.p0", VOID, new, self, Value(I32(1)), mask)

    def prefetch(self, level: int = 1) -> None:
        """Start bringing this line into that level of cache. Any address is safe."""
        call("llvm.prefetch.p0", VOID, self, *(Value(I32(n)) for n in (0, 4 - level, 1)))

    def atomic_add(self, amount: Index) -> Value:
        """Returns what was there before."""
        return Value(current.builder.atomic_rmw("add", self.raw, value(amount).raw, "seq_cst"))

    def atomic_store(self, new: Value) -> None:
        # As a fence and a plain store, since llvmlite's atomic one needs a typed pointer.
        current.builder.fence("release")
        self.store(new)

    def atomic_load(self) -> Value:
        return Value(current.builder.load_atomic(self.raw, "acquire", 8, typ=I64))


def local(element: ir.Type, count: int) -> Pointer:
    """A small array on the thread's stack."""
    with current.builder.goto_entry_block():
        slot = current.builder.alloca(element, I64(count))
        slot.align, slot.type = 64, ADDRESS
    return Pointer(slot, element)
