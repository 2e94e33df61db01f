"""The GPU backend beside the reference one, on the same steps."""

from dataclasses import replace

import pytest
import torch
from odd_models import SPECS, RandomAdapter, RandomCheckpoint
from pairs import PAGES, Pair

from fourfold import Error
from fourfold.backends import Settings, open_backend
from fourfold.batch import Batch, Span

pytestmark = pytest.mark.usefixtures("triton_runs")

GENERATING = [name for name, spec in SPECS.items() if spec.decoder]


@pytest.mark.parametrize("architecture", SPECS)
def test_float32_matches_the_reference(architecture):
    Pair(architecture).exercise()


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("architecture", SPECS)
def test_reduced_precision_is_near_float32(gpu, architecture, precision):
    Pair(architecture, precision).exercise()


@pytest.mark.parametrize(
    ("precision", "kv"), [("float32", None), ("int8", None), ("float32", "bfloat16"), ("bfloat16", "float32")]
)
def test_replay_levels_floors_and_kept_pages(precision, kv):
    Pair("causal-encoder-decoder", precision, kv).replay()


@pytest.mark.parametrize("head", ["embedding", "classes", "tags", "spans"])
def test_every_encoder_head(head):
    pair = Pair("encoder")
    pair.check(head, [Span(pair.tokens(count), range(count // 4, count)) for count in (5, 1, 9)])


def test_a_decoder_pools():
    pair = Pair("decoder")
    pair.extend(pair.begin([5, 18, 1]), [5, 18, 1], [range(5), range(18), range(1)], program="embedding")


@pytest.mark.parametrize("architecture", GENERATING)
def test_long_contexts_split_their_keys(gpu, architecture):
    pair = Pair(architecture)
    spans = pair.begin([530, 20], source_length=140)
    pair.extend(spans, [508, 2])
    pair.extend(spans, [3, 2], [range(3), range(2)])
    for _ in range(4):  # past 512 keys, where the number of splits changes
        pair.extend(spans, [1, 1])


def test_a_split_may_have_no_keys():
    """The pages are given their contents, since the interpreter would take minutes over such a prompt."""
    pair = Pair("causal-encoder-decoder")
    long, short = pair.begin([144, 16])
    long.tokens = pair.tokens(130)
    pair.reference.run("tokens", Batch([long]))
    for ours, theirs in ((pair.gpu.pages, pair.reference.pages), (pair.gpu.windows, pair.reference.windows)):
        ours.write(range(PAGES), theirs.read(range(PAGES)))
    pair.extend([long, short], [1, 2])


def test_an_adapter_is_used():
    pair = Pair("decoder")
    pair.extend(pair.begin([16]), [3], adapter=RandomAdapter("1", pair.spec))


@pytest.mark.parametrize("architecture", ["encoder", *GENERATING])
def test_adapters_take_turns(gpu, architecture):
    pair = Pair(architecture)
    for adapter in (RandomAdapter("1", pair.spec), RandomAdapter("2", pair.spec), None):
        pair.exercise(adapter)


def test_pages_survive_growth_and_are_copied():
    pair = Pair("causal-encoder-decoder")
    [first] = pair.begin([32])
    for count in (18, 1, 1, 1):
        pair.extend([first], [count])
    [second] = pair.begin([32])
    second = replace(first, pages=[first.pages[0], second.pages[1]], windows=[first.windows[0], second.windows[1]])
    for backend in (pair.gpu, pair.reference):
        backend.pages.reserve(PAGES + 1)
        backend.pages.copy(first.pages[1], second.pages[1])
        backend.windows.copy(first.windows[1], second.windows[1])
    for span in (first, second, first, second):
        pair.extend([span], [1])


@pytest.mark.parametrize("op", ["pool", "select", "rotation", "rotate", "attend_disentangled"])
def test_an_op_with_no_kernel_runs_in_pytorch(op, monkeypatch):
    from fourfold.backends.cuda.kernels import KERNELS

    monkeypatch.delitem(KERNELS, op)
    pair = Pair("disentangled" if "disentangled" in op else "encoder")
    pair.check("embedding", [Span(pair.tokens(count), range(1, count)) for count in (2, 5)])


def test_float32_stays_exact_when_the_program_allows_tf32(gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    Pair("encoder").encode("tokens")


def test_repeated_shapes_are_replayed(gpu, monkeypatch):
    pair = Pair("decoder")
    spans = pair.begin([40])
    for count in (9, 1, 1):
        pair.extend(spans, [count])
    monkeypatch.setattr("fourfold.backends.cuda.program.Program.launch", None)
    for _ in range(20):
        pair.extend(spans, [1])


@pytest.fixture
def cap_memory(gpu):
    def cap(spare_bytes):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + spare_bytes) / torch.cuda.mem_get_info()[1]
        )

    yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_running_out_of_memory_is_an_error_that_loses_nothing(cap_memory):
    pair = Pair("decoder")
    spans = pair.begin([40])
    for count in (9, 1, 1, 1):
        pair.extend(spans, [count])
    cap_memory(2**24)
    with pytest.raises(Error, match=r"too little memory for \d+ tokens of KV cache"):
        pair.gpu.pages.reserve(10**6)
    pages = pair.pages(2000)
    with pytest.raises(Error, match="too little memory for this step"):
        pair.gpu.run("tokens", Batch([Span(pair.tokens(2000), range(2000), 0, pages, windows=pages)] * 400))
    for _ in range(3):
        pair.extend(spans, [1])


def test_a_model_that_does_not_fit_is_an_error(cap_memory):
    checkpoint = RandomCheckpoint(replace(SPECS["decoder"], vocabulary=2**20))
    cap_memory(2**24)
    with pytest.raises(Error, match=r"too little memory for a random model in float32.*int8"):
        open_backend("triton", checkpoint, Settings("float32", "float32", "cuda", 1))


@pytest.mark.parametrize("backend", ["native", "triton"])
def test_the_cache_follows_free_memory(gpu, monkeypatch, backend):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (2**30, 2**36))
    opened = open_backend(backend, RandomCheckpoint(SPECS["decoder"]), Settings("float32", "float32", "cuda", 1))
    assert 2**29 <= opened.cache_bytes < 2**30
