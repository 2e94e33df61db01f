"""The work folder: checkpoints, the peers' environments and their converted models, each made on first need."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.shapes import SHAPES, write_random_checkpoint

REPOSITORY = Path(__file__).resolve().parent.parent
DEFAULT_ROOT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fourfold-benchmarks"

CHECKPOINTS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5": "google-t5/t5-small",
    "bart": "facebook/bart-large-cnn",
    "gpt2": "openai-community/gpt2",
}

# Arguments to pip, in order. optimum-onnx needs transformers 4 and the other exporters need 5.
ENVIRONMENTS = {
    "transformers5": (
        "install torch==2.13.0",
        "install torch==2.13.0 openvino==2026.4.1 openvino-genai==2026.4.1.0 optimum-intel==2.4.0 nncf==3.4.0"
        " onnxruntime==1.32.0 onnxruntime-genai==0.18.0 onnx onnx_ir ctranslate2==4.9.5 accelerate sentencepiece",
        # optimum-intel brings a torchvision built for another torch, which breaks importing transformers.
        "uninstall --yes torchvision openvino-telemetry",
    ),
    "transformers4": (
        "install torch==2.13.0",
        "install torch==2.13.0 optimum-onnx[onnxruntime]==0.1.0 onnxruntime==1.32.0 onnxruntime-genai==0.18.0"
        " accelerate sentencepiece",
    ),
    # Built from source for this CPU: ready-made builds may lack its vector instructions.
    "llamacpp": ("install --no-cache-dir llama-cpp-python==0.3.38 gguf==0.19.0 safetensors tokenizers==0.23.3",),
}
RUNS_IN = {
    "openvino": "transformers5",
    "ctranslate2": "transformers5",
    "onnxruntime": "transformers4",
    "llamacpp": "llamacpp",
}
CHILD_SETTINGS = {
    "CMAKE_ARGS": "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # else a timed start could include compiling an engine's Python
}


class SetupError(Exception):
    """A peer could not be installed, or a model could not be converted for it."""


def child_environment(**settings: str) -> dict[str, str]:
    search_path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    return os.environ | CHILD_SETTINGS | {"PYTHONPATH": search_path} | settings


def _exporter(engine: str, model: str) -> tuple[str, str]:
    """The module that converts a model for a peer, and the environment that it needs."""
    if engine == "onnxruntime":
        return ("onnx_genai", "transformers5") if model == "smollm" else ("onnx", "transformers4")
    return "gguf" if engine == "llamacpp" else engine, RUNS_IN[engine]


@dataclass(frozen=True)
class Workspace:
    root: Path

    def checkpoint(self, model: str) -> Path:
        link = self.root / "checkpoints" / model
        if model in SHAPES and not (link / "model.safetensors").exists():
            write_random_checkpoint(model, self.checkpoint("smollm"), link)
        if not link.exists():
            from huggingface_hub import snapshot_download

            folder = snapshot_download(
                CHECKPOINTS[model],
                allow_patterns=["model.safetensors", "*.json", "*.txt", "*.model"],
                ignore_patterns=["onnx/*", "openvino/*", "coreml/*", "runs/*"],
            )
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)  # left dangling by a cleared model cache
            link.symlink_to(folder)
        return link

    def python(self, engine: str) -> str:
        """The interpreter that runs an engine. fourfold and transformers use the current one."""
        return self._environment(RUNS_IN[engine]) if engine in RUNS_IN else sys.executable

    def converted(self, engine: str, model: str) -> Path:
        """The folder that holds a model in an engine's format."""
        source = self.checkpoint(model)
        if engine not in RUNS_IN:
            return source
        exporter, environment = _exporter(engine, model)
        target = self.root / "models" / engine / model
        command = [self._environment(environment), "-m", f"benchmarks.exporters.{exporter}"]
        self._make(target, f"convert {model} for {engine}", [[*command, model, str(source), str(target)]])
        return target

    def log(self, name: str) -> Path:
        (self.root / "logs").mkdir(parents=True, exist_ok=True)
        return self.root / "logs" / f"{name.replace(' ', '-')}.log"

    def _environment(self, name: str) -> str:
        folder = self.root / "envs" / name
        python = str(folder / "bin" / "python")
        installs = [[python, "-m", "pip", *arguments.split()] for arguments in ENVIRONMENTS[name]]
        self._make(folder, f"install the {name} environment", [[sys.executable, "-m", "venv", str(folder)], *installs])
        return python

    def _make(self, folder: Path, action: str, commands: list[list[str]]) -> None:
        """Run the commands unless they have finished before, so an interrupted setup resumes."""
        finished = folder / ".finished"
        if finished.exists():
            return
        print(f"Setup: {action}", file=sys.stderr, flush=True)
        with self.log(action).open("w") as log:
            for command in commands:
                if subprocess.run(command, stdout=log, stderr=log, env=child_environment(), check=False).returncode:
                    raise SetupError(f"Could not {action}; see {log.name}")
        finished.touch()
