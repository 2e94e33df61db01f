"""Numbers and vectors in generated code, and their arithmetic."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from llvmlite import ir

from fourfold.backends.cpu.target import Target

if TYPE_CHECKING:
    from fourfold.backends.cpu.language.pointers import Pointer

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
ADDRESS, VOID = ir.PointerType(), ir.VoidType()

Operand: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"


class _Current(threading.local):
    builder: ir.IRBuilder
    target: Target


current = _Current()


def _operator(on_ints: str, on_floats: str = "", swap: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        a, b = _alike(right, left) if swap else _alike(left, right)
        return Value(getattr(current.builder, on_floats if is_float(a.type) else on_ints)(a, b))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        a, b = _alike(left, right)
        compare = current.builder.fcmp_ordered if is_float(a.type) else current.builder.icmp_signed
        return Value(compare(symbol, a, b))

    return apply


class Value:
    """A number or a vector of numbers. Scalars and Python numbers spread to fit the other operand."""

    def __init__(self, raw: ir.Value) -> None:
        self._raw = raw

    @property
    def raw(self) -> ir.Value:
        return self._raw

    @property
    def lanes(self) -> int:
        return getattr(self._raw.type, "count", 1)

    __add__, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", swap=True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    # Unsigned: only counts and offsets are divided.
    __floordiv__, __rfloordiv__, __mod__ = _operator("udiv"), _operator("udiv", swap=True), _operator("urem")
    __and__, __or__, __lshift__, __rshift__ = (_operator(name) for name in ("and_", "or_", "shl", "lshr"))
    __xor__, shift_signed = _operator("xor"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__, equals, differs = (_comparison(s) for s in ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> Value:
        raw = self.raw
        return Value(current.builder.fneg(raw) if is_float(raw.type) else current.builder.neg(raw))

    def __invert__(self) -> Value:
        return Value(current.builder.not_(self.raw))

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("A generated value is not known while generating: use `when` or `select`.")

    def to(self, element: ir.Type, signed: bool = True) -> Value:
        """The same numbers in another type."""
        raw, builder = self.raw, current.builder
        source, wanted = _element(raw.type), shaped(element, self.lanes)
        if source == element:
            return Value(raw)
        if is_float(source):
            resize = builder.fptrunc if size(element) < size(source) else builder.fpext
            return Value((resize if is_float(element) else builder.fptosi)(raw, wanted))
        if is_float(element):
            return Value(builder.sitofp(raw, wanted))
        widen = builder.sext if signed else builder.zext
        return Value((builder.trunc if element.width < source.width else widen)(raw, wanted))

    def view(self, element: ir.Type) -> Value:
        """The same bits in another type."""
        raw = self.raw
        lanes = self.lanes * size(_element(raw.type)) // size(element)
        return Value(current.builder.bitcast(raw, shaped(element, lanes)))

    def bits(self) -> Value:
        """A vector of conditions as the bits of one number."""
        return Value(current.builder.bitcast(self.raw, ir.IntType(self.lanes))).to(I64, signed=False)

    def spread(self, lanes: int) -> Value:
        raw = self.raw
        single = current.builder.insert_element(ir.Constant(ir.VectorType(raw.type, 1), None), raw, I32(0))
        return Value(single).shuffle([0] * lanes)

    def shuffle(self, order: Iterable[int], other: Value | None = None) -> Value:
        """The lanes in another order. Those of `other` are numbered after this vector's."""
        raw, order = self.raw, list(order)
        mask = ir.Constant(ir.VectorType(I32, len(order)), order)
        return Value(current.builder.shuffle_vector(raw, raw if other is None else other.raw, mask))

    def split(self, lanes: int) -> list[Value]:
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes into one number, by halves."""
        value = Value(self.raw)
        while (half := value.lanes // 2) > 0:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return Value(current.builder.extract_element(value.raw, I32(0)))

    def sum(self) -> Value:
        return self.reduce(lambda a, b: a + b)


class Variable(Value):
    """A value that generated code may change. It is read afresh at each use."""

    def __init__(self, initial: Operand) -> None:
        super().__init__(value(initial).raw)
        with current.builder.goto_entry_block():
            self._slot = current.builder.alloca(self._raw.type)
        current.builder.store(self._raw, self._slot)

    @property
    def raw(self) -> ir.Value:
        return current.builder.load(self._slot, typ=self._raw.type)

    def get(self) -> Value:
        return Value(self.raw)

    def set(self, new: Operand) -> None:
        current.builder.store(_alike(new, Value(self._raw))[0], self._slot)

    def __iadd__(self, amount: Operand) -> Variable:
        self.set(self + amount)
        return self


def value(number: Operand) -> Value:
    if isinstance(number, Value):
        return number
    return Value(F32(number) if isinstance(number, float) else I64(number))


def constant(element: ir.Type, numbers: Sequence[float]) -> Value:
    return Value(ir.Constant(ir.VectorType(element, len(numbers)), list(numbers)))


def zeros(element: ir.Type, lanes: int) -> Value:
    return Value(ir.Constant(ir.VectorType(element, lanes), None))


def call(name: str, result: ir.Type, *arguments: Value | Pointer) -> Value:
    """Call an LLVM intrinsic or a function of the C library. LLVM accepts an intrinsic's older signatures."""
    raws, module = [argument.raw for argument in arguments], current.builder.module
    function = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, [r.type for r in raws]), name)
    return Value(current.builder.call(function, raws))


def intrinsic(name: str, *operands: Operand) -> Value:
    """An LLVM intrinsic whose operands and result have one type."""
    raws = _alike(*operands)
    return call(f"llvm.{name}.{suffix(raws[0].type)}", raws[0].type, *map(Value, raws))


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    return intrinsic("fma", a, b, c)


def select(condition: Value, yes: Operand, no: Operand) -> Value:
    return Value(current.builder.select(condition.raw, *_alike(yes, no, lanes=condition.lanes)))


def maximum(a: Operand, b: Operand) -> Value:
    """The larger, or b if either is NaN."""
    first, second = map(Value, _alike(a, b))
    return select(first > second, first, second)


def minimum(a: Operand, b: Operand) -> Value:
    first, second = map(Value, _alike(a, b))
    return select(first < second, first, second)


def pinned(vector: Value) -> Value:
    """The vector, computed before any later load. Otherwise LLVM moves loads up until it runs out of registers."""
    raw, register = vector.raw, "v" if current.target.machine == "x86_64" else "w"
    signature = ir.FunctionType(raw.type, [raw.type])
    return Value(current.builder.asm(signature, "", f"={register},0,~{{memory}}", [raw], side_effect=True))


def ceil_div(count: Any, unit: Any) -> Any:
    """For generated values and Python integers alike."""
    return (count + (unit - 1)) // unit


def round_up(count: Any, unit: Any) -> Any:
    return ceil_div(count, unit) * unit


def size(element: ir.Type) -> int:
    return {"double": 8, "float": 4, "half": 2}.get(str(element)) or element.width // 8


def _element(kind: ir.Type) -> ir.Type:
    return getattr(kind, "element", kind)


def is_float(kind: ir.Type) -> bool:
    return _element(kind) in (F64, F32, F16)


def shaped(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def suffix(kind: ir.Type) -> str:
    return (f"v{kind.count}" if isinstance(kind, ir.VectorType) else "") + _element(kind).intrinsic_name


def _alike(*operands: Operand, lanes: int = 1) -> list[ir.Value]:
    """The operands in one type: that of the first generated one, as wide as the widest."""
    known = [operand for operand in operands if isinstance(operand, Value)] or [value(operands[0])]
    element, lanes = _element(known[0]._raw.type), max(lanes, *(operand.lanes for operand in known))

    def fit(operand: Operand) -> ir.Value:
        if not isinstance(operand, Value):
            return element(operand) if lanes == 1 else constant(element, [operand] * lanes).raw
        return (operand.spread(lanes) if operand.lanes < lanes else operand).raw

    return [fit(operand) for operand in operands]
