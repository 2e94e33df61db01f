"""Decoders for ONNX Runtime GenAI, from its own model builder."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.exporters import run_from_command_line

BUILDER_PRECISIONS = {"f32": "fp32", "int8": "int8", "int4": "int4"}


def export(model: str, source: Path, target: Path) -> None:
    for weights, precision in BUILDER_PRECISIONS.items():
        with tempfile.TemporaryDirectory(dir=target) as scratch:
            command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "--execution_provider", "cpu"]
            command += ["--input", str(source), "--output", str(target / weights), "--cache_dir", scratch]
            # Pruning computes logits for the last position only, which prefill needs to be fast.
            command += ["--precision", precision, "--extra_options", "prune_lm_head=true", "hf_token=false"]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    run_from_command_line(export)
