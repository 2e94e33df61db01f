"""The page of varied text that calibration reads. It is kept apart so that reading it does not import PyTorch."""

from importlib.resources import files


def sample_text() -> str:
    """Passages of prose, code and other languages, with an empty line between each two."""
    return files("fourfold.backends").joinpath("calibration.txt").read_text(encoding="utf-8")
