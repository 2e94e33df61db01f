import os
import signal
from pathlib import Path

import pytest
from browser import browser, visit  # noqa: F401

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# A shell starts a background job with Ctrl-C ignored, which the tests of it and their processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("bert", head="classes", **config)` is the folder of a small random checkpoint. Copy it to change it."""
    from tiny import save

    folders = {}

    def folder(family, head="tokens", **config):
        key = repr((family, head, sorted(config.items())))
        if key not in folders:
            folders[key] = save(tmp_path_factory.mktemp(family), family, head, **config)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def shared_data():
    path = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip(f"the real data sets are not at {path}")
    return path
