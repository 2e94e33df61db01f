"""The kernel generator and the kernels' arithmetic, below the level of a model."""

import ctypes
import re

import numpy as np
import pytest
import torch

from fourfold.backends.calibration import describe
from fourfold.backends.cpu import compiler, packing, target
from fourfold.backends.cpu.kernels import attention, inputs, matmul, packed, pages, rowwise
from fourfold.backends.cpu.kernels.dots import Int4, Int8, Int16, dot_for
from fourfold.backends.cpu.kernels.functions import ACTIVATIONS, exp2
from fourfold.backends.cpu.kernels.step import STEP_WORDS
from fourfold.backends.cpu.language.control import loop
from fourfold.backends.cpu.language.values import F32
from fourfold.backends.cpu.layout import HeadLayout
from fourfold.backends.cpu.memory import allocate
from fourfold.backends.cpu.reductions import CpuReductions
from fourfold.backends.cpu.rounding import Rounder
from fourfold.backends.cpu.team import follow, lead, team
from fourfold.engine import reductions
from fourfold.model import ops

each_target = pytest.mark.parametrize("cpu", target.supported(), ids=lambda cpu: cpu.name)


def apply_function(values, count, *, name):
    for start in loop(0, count[0], 8):
        at = values.view(F32) + start
        at.store((exp2 if name == "exp2" else ACTIVATIONS[name])(at.load(8)))


def natively(name, x):
    y, count = x.numpy().copy(), np.array([len(x)])
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
    function(compiler.address(apply_function, target.host(), name=name))(y.ctypes.data, count.ctypes.data)
    return y


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "relu", "silu", "tanh"])
def test_activations_equal_pytorchs_from_tiny_to_huge(name):
    sizes = torch.logspace(-8, 9, 4000)
    x = torch.cat([sizes, -sizes, torch.linspace(-6, 6, 4000)])
    np.testing.assert_allclose(natively(name, x), ops.activate(x.double()[None], name)[0], rtol=2e-6, atol=5e-7)


def test_exp2_is_exact_where_softmax_relies_on_it():
    x = torch.linspace(-120, 0, 8000)
    np.testing.assert_allclose(natively("exp2", x), x.double().exp2(), rtol=5e-7)
    assert natively("exp2", torch.tensor([0, -127, -1e30, -torch.inf] * 2)).tolist() == [1, 0, 0, 0] * 2


@pytest.mark.parametrize(("rows", "width", "count"), [(1, 5, 8), (2, 70, 1), (4, 1000, 8), (3, 4133, 40), (9, 99, 701)])
def test_reductions_equal_numpys_with_ties_and_bans(rows, width, count):
    generator = np.random.default_rng(width)
    logits = generator.normal(0, 4, (rows, width + 7)).round(1).astype(np.float32)[:, :width]
    logits[:, 1::3] = -np.inf
    native, offsets = CpuReductions(target.host()), generator.integers(3, size=rows).tolist()
    np.testing.assert_allclose(native.log_sum_exp(logits), reductions.log_sum_exp(logits), rtol=1e-6)
    for shifts in (offsets, generator.normal(-50, 1, rows).tolist()):
        assert native.top(logits, count, shifts) == reductions.top(logits, count, shifts)
    for temperature in (1e-6, 0.7, 1e9):
        found, expected = (each.weights(logits[0].copy(), temperature) for each in (native, reductions))
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-37)


def run_kernel(cpu, kernel, rows, *arguments, **options):
    step, table = np.zeros(STEP_WORDS, np.int64), np.array([rows], np.int32)
    words = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
    step[: 3 + len(words)] = compiler.address(kernel, cpu, **options), table.ctypes.data, 0, *words
    team(cpu, 2).run(step.ctypes.data, 1, 0, 1 << 16)


def multiply(cpu, prepared, pieces, width, outputs, precision="int8"):
    out = np.zeros((len(prepared), outputs), np.float32)
    weights = allocate(sum(piece.size for piece in pieces))
    weights[:] = np.concatenate([piece.ravel() for piece in pieces])
    arguments = (
        prepared,
        prepared.shape[1] // 4,
        weights,
        width // dot_for(precision, cpu).depth,
        outputs,
        0,
        0,
        out,
        outputs,
    )
    run_kernel(cpu, matmul.matmul, len(prepared), *arguments, precision=precision, activation=None, gated=False)
    return out


def prepare(cpu, x, balance, precision="int8"):
    prepared = np.zeros((len(x), inputs.HEADER + dot_for(precision, cpu).input_bytes(x.shape[1])), np.uint8)
    arguments = x.shape[1], x, x.shape[1], 0, 0, 0, 0, 0, balance, prepared, prepared.shape[1] // 4
    run_kernel(cpu, inputs.prepare, len(x), *arguments, precision=precision)
    return prepared


def hard_rows(count, width, cpu):
    """Rows that are, once rotated, the worst for 16-bit sums: all one size, and of one sign or sparse or random."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(count, width, generator=generator)
    kinds = [noise.abs() * 0 + 1, noise.abs() * 0 - 1, noise.sign(), noise * (noise.abs() > 2), noise]
    rotated = torch.stack([kinds[row % len(kinds)][row] for row in range(count)])
    return rotated, rotated @ packing.rotate(torch.eye(width), cpu.lanes)


@each_target
@pytest.mark.parametrize("rows", [1, 2, 5, 13, 70])
def test_p13_integer_sums_are_exact_at_the_extremes(cpu, rows):
    """Without VNNI, byte products added in pairs saturate at 16 bits. Nothing that we quantise may do so."""
    dot, width = Int8(cpu), 512
    weight, _ = Rounder(dot, torch.zeros(width, 1))(hard_rows(64, width, cpu)[0].T)
    prepared = prepare(cpu, hard_rows(rows, width, cpu)[1].numpy(), np.repeat(np.float32([1, 0]), width))
    prepared[:, :4].view(np.float32)[:] = 1
    runs = prepared[:, inputs.HEADER :].reshape(rows, width // 32, -1)
    x = (runs[..., :32] - np.uint8(dot.input_zero)).view(np.int8).astype(np.int64)
    assert x.max() > 45
    if dot.narrow:
        x *= np.tile(runs[..., 32:].view(np.int16).repeat(2, axis=2), 8)
    exact = x.reshape(rows, width) @ weight.numpy().astype(np.int64)
    pieces = packing.in_order([packing.lay_out(dot, weight, torch.ones(64), torch.zeros(64))])
    np.testing.assert_array_equal(multiply(cpu, prepared, pieces, width, 64), exact.astype(np.float32))


@each_target
@pytest.mark.parametrize("rows", [1, 7])
def test_p13_a_row_of_255s_times_a_column_of_127s(cpu, rows):
    x, weight = torch.full((rows, 256), 255.0), torch.full((64, 256), 127.0)
    sample = describe(torch.cat([torch.eye(256), -torch.eye(256)]), weight)
    pieces = packing.strips(Int8(cpu), weight, None, 1.0, False, sample)
    product = multiply(cpu, prepare(cpu, x.numpy(), packing.balance(sample).numpy()), pieces, 256, 64)
    np.testing.assert_allclose(product, 255 * 127 * 256, rtol=1e-6)


@pytest.mark.parametrize(
    "cpu", [cpu for cpu in target.supported() if cpu.machine == "x86_64"], ids=lambda cpu: cpu.name
)
@pytest.mark.parametrize(("rows", "width"), [(1, 64), (7, 768), (64, 8192)])
def test_int16_products_never_overflow_and_are_finer_than_bfloat16s(cpu, rows, width):
    weight = torch.randn(64, width, generator=torch.Generator().manual_seed(width))
    weight[0], weight[1], weight[2, 5], weight[3] = 1, -1, 3000, 0
    x = weight[:rows] * torch.logspace(-6, 6, rows)[:, None]  # parallel to a column, which gives the largest sum
    pieces = packing.strips(Int16(cpu), weight, None, 1.0, False, None)
    found = multiply(cpu, prepare(cpu, x.numpy(), 0, "int16"), pieces, width, 64, "int16")
    exact, lengths = x.double() @ weight.double().T, torch.outer(x.norm(dim=1), weight.norm(dim=1)).clamp(1e-20)
    errors = [(each - exact) / lengths for each in (torch.from_numpy(found), x.bfloat16().float() @ weight.T)]
    assert errors[0].abs().max() < 2e-3
    assert rows == 1 or errors[0].abs().median() < errors[1].abs().median()


def test_int4_weights_keep_the_limits_of_16_bit_sums():
    dot = Int4(target.TARGETS["avx2"])
    rows = torch.zeros(3, 1024)
    rows[0, :32], rows[1, 100:164], rows[2] = 1, -1, torch.randn(1024, generator=torch.Generator().manual_seed(0))
    rounded = Rounder(dot, torch.zeros(1024, 1))(rows.T)[0].T
    assert rounded.reshape(3, -1, dot.RUN, 2, 2).square().sum((2, 4)).max() <= dot.WEIGHT_LENGTH**2
    assert dot.WEIGHT_LENGTH * dot.INPUT_LENGTH < 2**15


def assembly(kernel, name, **options):
    module, machine = compiler.optimised(kernel, target.TARGETS[name], **options)
    assert machine.emit_object(module.clone())
    return machine.emit_assembly(module)


@pytest.mark.parametrize(
    ("name", "precision", "instruction"),
    [
        ("avx512-bf16", "bfloat16", r"vdpbf16ps\s.*zmm"),
        ("avx512", "int4", r"vpdpbusd\s.*zmm"),
        ("avx2-vnni", "int8", r"\{vex\}\s+vpdpbusd\s.*ymm"),
        ("avx2", "int8", r"vpmaddubsw\s.*ymm"),
        ("avx2", "int16", r"vpmaddwd\s.*ymm"),
        ("avx2-vnni", "int16", r"\{vex\}\s+vpdpwssd\s.*ymm"),
        ("neon-dot", "int4", r"sdot"),
        ("neon", "int8", r"smull"),
        ("neon", "bfloat16", r"fmla"),
    ],
)
def test_one_generator_serves_every_instruction_set(name, precision, instruction):
    assert re.search(instruction, assembly(matmul.matmul, name, precision=precision, activation="gelu", gated=True))
    assert assembly(inputs.prepare, name, precision=precision)


def test_the_other_kernels_compile_for_neon():
    layout = HeadLayout("bfloat16", 64, 64)
    assert "fmla" in assembly(attention.attend, "neon-dot", layout=layout, by_distance="bias")
    fp4 = HeadLayout("fp4", 16, 16, predicted=True)
    assert "tbl" in assembly(attention.attend, "neon-dot", layout=fp4, by_distance=None)
    for kernel, options in [
        (packed.store_packed, {"layout": fp4}),
        *((each, {"layout": layout}) for each in (pages.store, attention.join)),
        *((each, {}) for each in (lead, follow, rowwise.normalize, rowwise.rotation, rowwise.rotate)),
        (rowwise.lookup, {"dtype": "float16"}),
        (rowwise.pool, {"pooling": "mean"}),
    ]:
        assert "ret" in assembly(kernel, "neon-dot", **options)
