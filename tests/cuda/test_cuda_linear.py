"""Each way of multiplying, against float64 on the weights as they are stored."""

from types import SimpleNamespace

import pytest
import torch

from fourfold.backends.cuda.weights import Matrix, dequantize, quantize
from fourfold.model import ops
from fourfold.spec import Norm


def error(got, expected):
    return float((got.double() - expected).norm() / expected.norm())


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.006), (4, 0.085)])
def test_quantised_weights_are_close(bits, limit):
    weight = torch.randn(64, 1000, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    matrix = quantize(weight, bits, torch.device("cpu"))
    assert error(dequantize(matrix), weight) < limit
    assert not dequantize(matrix)[0].any()
    assert matrix.values.nbytes + matrix.scales.nbytes == 64 * 1024 * (bits + 0.5) / 8


@pytest.mark.parametrize("rows", [1, 5, 40, 70])
@pytest.mark.parametrize("bits", [0, 8, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_products_with_every_edge(triton_runs, dtype, bits, rows):
    from fourfold.backends.cuda.kernels.linear import linear

    device = triton_runs
    generator = torch.Generator().manual_seed(0)
    inputs, outputs, norm = 4500 if device.type == "cuda" or rows == 1 else 2100, 2 * 37, Norm("rms", 1e-6)
    x, weight, bias, gains, addend = (
        torch.randn(shape, generator=generator).to(device)
        for shape in ((rows, inputs), (outputs, inputs), (outputs,), (inputs,), (rows, outputs))
    )
    matrix = quantize(weight, bits, device) if bits else Matrix(weight.to(dtype), inputs)
    step = SimpleNamespace(dtype=dtype, empty=lambda *shape: x.new_full(shape[:2], torch.nan, dtype=shape[2]))

    got = linear(step, torch.float32, x, matrix, bias, 0.02, norm, gains, None, addend, "silu", True)

    exact = dequantize(matrix) if bits else matrix.values
    product = ops.linear(ops.normalize(x, gains, None, norm).double(), exact, bias, 0.02)
    assert error(got, ops.activate(product + addend, "silu", True)) < (1e-5 if dtype == torch.float32 else 0.01)
