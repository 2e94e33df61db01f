"""OpenVINO IR: float32 and float16 weights, NNCF's weight compression, and calibrated int8 for encoders."""

import shutil
from pathlib import Path

import nncf
import openvino
from nncf.quantization.advanced_parameters import AdvancedQuantizationParameters, OverflowFix
from optimum.exporters.openvino import main_export
from optimum.intel import OVConfig
from transformers import AutoTokenizer

from benchmarks import machine
from benchmarks.exporters import ENCODERS, OPTIMUM_TASKS, run_from_command_line
from benchmarks.shapes import DECODERS, SHAPES
from benchmarks.text import builtin_prose, split_sentences

CALIBRATION_SENTENCES = 48


def calibrate(graph: openvino.Model, source: Path) -> openvino.Model:
    tokenizer = AutoTokenizer.from_pretrained(source)
    samples = []
    for sentence in split_sentences(builtin_prose())[-CALIBRATION_SENTENCES:]:
        encoded = tokenizer(sentence, return_tensors="np", return_token_type_ids=True)
        samples.append({port.any_name: encoded[port.any_name] for port in graph.inputs})
    overflow_fix = OverflowFix.ENABLE if machine.int8_products_saturate() else OverflowFix.DISABLE
    return nncf.quantize(
        graph,
        nncf.Dataset(samples),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER,
        advanced_parameters=AdvancedQuantizationParameters(overflow_fix=overflow_fix),
    )


def compress(graph: openvino.Model, weights: str, source: Path) -> openvino.Model:
    if weights == "w8a8":
        return calibrate(graph, source)
    if weights == "w8":
        return nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT8_ASYM)
    if weights == "w4":  # the default group of 128 does not divide SmolLM2's width
        return nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=64)
    return graph


def export(model: str, source: Path, target: Path) -> None:
    exact, bits = target / "f32", 16 if model in SHAPES else 32
    main_export(
        str(source),
        exact,
        task=OPTIMUM_TASKS[model],
        library_name="transformers",
        ov_config=OVConfig(dtype=f"fp{bits}"),
        model_loading_kwargs={"torch_dtype": f"float{bits}"},  # else a bfloat16 checkpoint keeps 16-bit weights
        convert_tokenizer=model in DECODERS,
    )
    formats = ["f16", "w8"] + ["w8a8"] * (model in ENCODERS) + ["w4"] * (model == "smollm")
    for weights in ["w8"] if model in SHAPES else formats:
        shutil.copytree(exact, target / weights, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*_model.*"))
        for path in exact.glob("*_model.xml"):
            graph = compress(openvino.Core().read_model(path), weights, source)
            openvino.save_model(graph, target / weights / path.name, compress_to_fp16=weights == "f16")
    if model in SHAPES:  # only one format is timed, and these are large
        shutil.rmtree(exact)


if __name__ == "__main__":
    run_from_command_line(export)
