"""CTranslate2 models with float32 and int8 weights."""

from pathlib import Path

from ctranslate2.converters import TransformersConverter

from benchmarks.exporters import run_from_command_line


def export(model: str, source: Path, target: Path) -> None:
    for weights, quantization in {"f32": "float32", "int8": "int8"}.items():
        TransformersConverter(str(source)).convert(str(target / weights), quantization=quantization, force=True)


if __name__ == "__main__":
    run_from_command_line(export)
