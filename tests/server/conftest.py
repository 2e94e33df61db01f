import pytest
from loopback import serving

import fourfold


@pytest.fixture(scope="session")
def llama_folder(tiny):
    """With room in its context for long answers, and in its vocabulary for more special tokens."""
    return tiny("llama", max_position_embeddings=2048, vocab_size=340)


@pytest.fixture(scope="session")
def models(tiny, llama_folder):
    folders = {
        "llama": llama_folder,
        "ced": tiny("ced"),
        "t5": tiny("t5"),
        "bert": tiny("bert"),
        "classes": tiny("bert", "classes", id2label={0: "entailment", 1: "neutral", 2: "contradiction"}),
        "ranker": tiny("bert", "classes", num_labels=1),
        "tags": tiny("bert", "tags"),
        "spans": tiny("bert", "spans"),
    }
    return {name: fourfold.load(folder, threads=1, device="cpu") for name, folder in folders.items()}


@pytest.fixture(scope="session")
def server(models):
    with serving(models) as client:
        yield client
