"""Making a bundle: what it is made from, and that it needs no help from PyTorch afterwards."""

import io
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tiny_gemma
import torch
import transformers
from random_models import ARCHITECTURES, RandomCheckpoint, random_sequences, random_spec, run
from safetensors.torch import load_file, save_file
from test_native_backend import assert_identical
from tiny import FAMILIES, auto_class

import fourfold
from fourfold.backends import Settings, default_kv
from fourfold.backends.capture import capture
from fourfold.backends.cpu import bundle, packing, target
from fourfold.backends.cpu.backend import CpuBackend
from fourfold.backends.cpu.bundling import write_bundle
from fourfold.backends.cpu.lowering.core import LOWERERS, register_mechanisms
from fourfold.backends.joined import Joined
from fourfold.families import read_spec
from fourfold.model import Transformer, ops

CONFIGS = {name: config for name, (config, _) in FAMILIES.items()} | tiny_gemma.CONFIGS
OF_WEIGHTS_ALONE = {"bias_by_distance", "half_of_each", "ones"}  # which capture works out


def test_every_op_has_kernels():
    register_mechanisms()
    assert set(ops.OPS) - OF_WEIGHTS_ALONE == set(LOWERERS)


@pytest.mark.parametrize("family", CONFIGS)
def test_no_family_falls_back_to_pytorch(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    config.architectures = [auto_class(family)._model_mapping._model_mapping[family]]
    config.save_pretrained(tmp_path)
    model = Transformer.unallocated(read_spec(tmp_path))
    register_mechanisms()
    assert {step.op for program in model.spec.programs for step in capture(model, program)[0]} <= set(LOWERERS)


def test_a_bundles_name_covers_all_the_code_that_wrote_it():
    root, waiting, found = Path(fourfold.__file__).parent, ["backends/cpu/bundling"], set()
    while waiting:
        if (path := root / f"{waiting.pop()}.py").exists() and path not in found:
            found.add(path)
            for module, names in re.findall(r"from fourfold\.(backends\S*) import (\([^)]*|.*)", path.read_text()):
                waiting += [f"{module}.{name}".replace(".", "/") for name in re.findall(r"\w+", names)]
                waiting.append(module.replace(".", "/"))
    covered = {root / part for part in bundle.PACKING_CODE}
    assert root / "backends/cpu/kernels/dots.py" in found
    assert not [path for path in found if not covered & {path, *path.parents}]


def test_the_bytes_do_not_depend_on_the_thread_count(monkeypatch):
    monkeypatch.setattr(packing, "_CHUNK_VALUES", 1)
    files = {threads: io.BytesIO() for threads in (1, 3)}
    for threads, file in files.items():
        write_bundle(file, RandomCheckpoint(random_spec("decoder", 0)), "int8", target.host(), threads, None)
    assert files[1].getvalue() == files[3].getvalue()


def test_a_joined_weight_acts_as_its_parts_would_together():
    parts = [torch.randn(2, 3).bfloat16(), torch.randn(4, 3)]
    weight, x = torch.nn.Parameter(Joined(parts), requires_grad=False), torch.randn(5, 3)
    assert (weight.shape, weight.dtype) == ((6, 3), torch.float32)
    assert ops.linear(x, weight, None).equal(ops.linear(x, torch.cat(parts), None))


@dataclass
class _Spoiled(RandomCheckpoint):
    """One token's embedding holds a number that is not finite, or nearly so."""

    number: float = 0.0

    @property
    def fingerprint(self):
        return f"{super().fingerprint} {self.number}"

    def weights(self, shapes, join=None):
        found = super().weights(shapes)
        found["tokens"][0, 3] = self.number
        return found


@pytest.mark.parametrize(("precision", "number"), [("float32", np.nan), ("int8", np.inf), ("int4", 1e30)])
def test_a_number_that_is_not_finite_spoils_only_the_sequence_that_reads_it(precision, number):
    spec = random_spec(ARCHITECTURES[1], 0)
    native = CpuBackend(_Spoiled(spec, number=number), Settings(precision, default_kv(precision, "cpu"), "cpu", 2))
    sound = [[token or 1 for token in tokens] for tokens in random_sequences(spec, [20, 3])]
    expected = run(native, spec, sound, program="embedding")
    assert_identical(run(native, spec, [[1, 0, 2] * 9, *sound], program="embedding")[1:], expected)
    assert_identical(run(native, spec, sound, program="embedding"), expected)


@pytest.mark.parametrize("factor", [2.0**14, 2.0**-14])
def test_bfloat16_bears_a_channel_whose_inputs_and_weights_are_far_apart(tiny, tmp_path, factor):
    """The model computes the same, and bfloat16 proper would not notice."""
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    weights, ids = load_file(folder / "model.safetensors"), list(range(5, 45))
    weights["model.layers.0.mlp.up_proj.weight"][5] *= factor
    weights["model.layers.0.mlp.down_proj.weight"][:, 5] /= factor
    weights["model.norm.weight"][3] *= factor
    weights["lm_head.weight"][:, 3] /= factor
    save_file(weights, folder / "model.safetensors")
    expected = fourfold.load(folder, backend="reference", device="cpu").logits(ids)
    found = fourfold.load(folder, precision="bfloat16", device="cpu").logits(ids)
    assert abs(found - expected).max() < 0.02 * abs(expected).max()
