import pytest
import random_checkpoint
from safetensors.numpy import load_file


@pytest.fixture(scope="session")
def published(shared_data):
    """The folder of the published config, the list of its tensors, and a tiny checkpoint with its expected values."""
    if not (path := shared_data.parent / "deepseek-v41").is_dir():
        pytest.skip(f"DeepSeek-V4.1's test data is not at {path}")
    return path


@pytest.fixture(scope="session")
def expected(published):
    return load_file(published / "tiny" / "expected.safetensors")


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A random checkpoint with every mechanism, in shards and with vision tensors. Copy it to change it."""
    return random_checkpoint.write(tmp_path_factory.mktemp("small"), shards=3, vision=True)
