"""ONNX graphs for encoders and encoder-decoders: float32, and dynamically quantised int8."""

import json
import shutil
from pathlib import Path

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from optimum.exporters.onnx import main_export

from benchmarks import machine
from benchmarks.exporters import ENCODERS, OPTIMUM_TASKS, run_from_command_line


def fuse_encoder(path: Path, config: dict[str, int]) -> None:
    heads = config.get("num_attention_heads") or config["n_heads"]
    width = config.get("hidden_size") or config["dim"]
    graph = optimize_model(str(path), model_type="bert", num_heads=heads, hidden_size=width)
    if not graph.get_fused_operator_statistics()["Attention"]:
        raise RuntimeError(f"ONNX Runtime fused no attention in {path}, so it would be timed below its best.")
    graph.save_model_to_file(str(path))


def export(model: str, source: Path, target: Path) -> None:
    exact, quantised = target / "f32", target / "int8"
    main_export(
        str(source),
        exact,
        task=OPTIMUM_TASKS[model],
        library_name="transformers",
        model_loading_kwargs={"attn_implementation": "eager"},  # the pattern that the optimiser recognises
        no_post_process=True,
        do_validation=False,
    )
    if model in ENCODERS:
        fuse_encoder(exact / "model.onnx", json.loads((source / "config.json").read_text()))
    shutil.copytree(exact, quantised, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.onnx*"))
    for path in exact.glob("*.onnx"):
        quantize_dynamic(
            path,
            quantised / path.name,
            op_types_to_quantize=["MatMul", "Attention"],
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=machine.int8_products_saturate(),
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},  # fused operators defeat type inference
        )


if __name__ == "__main__":
    run_from_command_line(export)
