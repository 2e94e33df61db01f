import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny import TEXT

import fourfold

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GOODS = ["apples"] * 30 + ["engine parts"] * 30 + ["violins"] * 30
CRATES = " ".join(f"Crate {index} holds {goods}." for index, goods in enumerate(GOODS))
LIMIT = 40


@pytest.fixture
def sentence_model(tiny, tmp_path):
    """Saves a sentence-transformers model, and gives it as that library and as we load it."""

    def make(pooling="mean", after=(), include_prompt=True, family="bert", lower_case=False, **settings):
        body = modules.Transformer(str(tiny(family, None)), max_seq_length=LIMIT)
        pool = modules.Pooling(48, pooling_mode=pooling, include_prompt=include_prompt)
        SentenceTransformer(modules=[body, pool, *after], device="cpu", **settings).save(
            str(tmp_path), create_model_card=False
        )
        if lower_case:
            (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"do_lower_case": True}))
        return SentenceTransformer(str(tmp_path), device="cpu"), fourfold.load(tmp_path, device="cpu")

    return make


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_p1_p12_neighbours_do_not_change_a_vector(load, precision):
    """No padding is pooled and no int8 scale is shared, so a vector is the same in any batch, bit for bit."""
    model, long = load(MINILM, precision), " ".join(CRATES.split()[:200])
    tea, crates = model.embed("Tea is ready."), model.embed(long)
    assert_array_equal(model.embed(["Tea is ready.", long]), [tea, crates])
    assert_array_equal(model.embed([long, "Tea is ready."]), [crates, tea])
    assert tea @ load(MINILM).embed("Tea is ready.") > 0.999


def test_p3_the_limit_is_sentence_transformers_and_nothing_is_cut_by_default(load):
    """MiniLM states 128, 256 and 512 tokens in three files. 256 is right."""
    model = load(MINILM)
    assert_allclose(model.embed(CRATES, truncate=True)[:3], [-0.0058, 0.0070, 0.0051], atol=1e-4)
    assert model.embed("violins") @ (model.embed(CRATES) - model.embed(CRATES, truncate=True)) > 0.05


def test_p4_the_tokenizers_stored_padding_is_not_used(load):
    """MiniLM's tokenizer.json pads to 128, yet `Tea` is 3 tokens."""
    assert_array_equal(load(MINILM).embed("Tea"), load(MINILM).embed([101, 5572, 102]))


def test_p5_minilm_follows_its_pooling_file(load, tmp_path):
    shutil.copytree(load(MINILM).checkpoint.folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("o*"))
    pooling = tmp_path / "1_Pooling" / "config.json"
    switched = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    pooling.write_text(json.dumps(json.loads(pooling.read_text()) | switched))
    vectors = fourfold.load(tmp_path, device="cpu").embed(TEXT)
    assert_allclose(vectors, SentenceTransformer(str(tmp_path), device="cpu").encode(TEXT), atol=1e-5)
    assert np.abs(vectors - load(MINILM).embed(TEXT)).max() > 0.05


@pytest.mark.parametrize("pooling", ["max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ("cls", "mean")])
def test_p5_poolings(sentence_model, pooling):
    theirs, ours = sentence_model(pooling)
    assert_allclose(ours.embed(TEXT, truncate=True), theirs.encode(TEXT), atol=1e-4)


def test_p5_dense_normalize_and_lower_case(sentence_model):
    torch.manual_seed(0)
    after = [modules.Dense(48, 21), modules.Dense(21, 7, bias=False, activation_function=torch.nn.Identity())]
    theirs, ours = sentence_model(after=[*after, modules.Normalize()], family="roberta", lower_case=True)
    assert_allclose(ours.embed(TEXT, truncate=True), theirs.encode(TEXT), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "pooling", "include_prompt"),
    [("bert", "mean", True), ("bert", "cls", False), ("roberta", "mean", False), ("gpt2", "mean", False)],
)
def test_p5_default_named_and_literal_prompts(sentence_model, family, pooling, include_prompt):
    prompts = {"query": "The question: ", "document": "text: "}
    theirs, ours = sentence_model(pooling, (), include_prompt, family, prompts=prompts, default_prompt_name="document")
    texts = ["Tea is ready!", "A cat sleeps"]
    assert_allclose(ours.embed(texts), theirs.encode(texts), atol=1e-5)
    assert_allclose(ours.embed(texts, "query"), theirs.encode(texts, prompt_name="query"), atol=1e-5)
    assert_allclose(ours.embed(texts, "noon: "), theirs.encode(texts, prompt="noon: "), atol=1e-5)
    assert_allclose(ours.embed(texts, ""), theirs.encode(texts, prompt=""), atol=1e-5)
    assert_allclose(ours.embed(CRATES, truncate=True), theirs.encode(CRATES), atol=1e-5)
    with pytest.raises(fourfold.InputError, match=r"no prompt named 'qeury'.*query"):
        ours.embed(texts, "qeury")


def test_lower_case_spares_special_tokens_and_has_no_final_sigma(sentence_model):
    theirs, ours = sentence_model(family="roberta", lower_case=True)
    assert_allclose(ours.embed("ΟΔΟΣ </s> <MASK>"), theirs.encode("ΟΔΟΣ </s> <MASK>"), atol=1e-5)


def test_a_sentence_model_of_bart_pools_its_decoder(sentence_model):
    theirs, ours = sentence_model(family="bart")
    assert_allclose(ours.embed(TEXT[0][:30]), theirs.encode(TEXT[0][:30]), atol=1e-5)


def test_p5_an_unknown_module_is_named(sentence_model):
    with pytest.raises(fourfold.CheckpointError, match="WeightedLayerPooling"):
        sentence_model(after=[modules.WeightedLayerPooling(48, 2, 1)])


def test_windows_each_have_the_prompt_and_are_weighted_by_tokens(sentence_model):
    theirs, ours = sentence_model(include_prompt=False)
    room = LIMIT - 4  # [CLS] tea : ... [SEP]
    pieces = ["cat " * room, "ferry " * room, "noon " * 5]
    expected = np.average(theirs.encode(pieces, prompt="tea: "), axis=0, weights=[room, room, 5])
    assert_allclose(ours.embed("".join(pieces), "tea: "), expected, atol=1e-5)
    with pytest.raises(fourfold.InputError, match="The prompt has 40 tokens"):
        ours.embed("cat", "tea " * 40)


@pytest.mark.parametrize("family", ["distilbert", "gpt2", "llama", "t5"])
def test_a_plain_checkpoint_gives_its_mean_hidden_state(tiny, load, oracle, family):
    tokenizer, model = oracle(family, None)
    body = model.encoder if family == "t5" else model
    expected = [body(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0].mean(0) for text in TEXT]
    assert_allclose(load(tiny(family, None)).embed(TEXT), torch.stack(expected), atol=1e-4)


def test_token_ids_give_what_their_text_gives(tiny, load):
    model = load(tiny("bert", None))
    for text in (TEXT[0], CRATES):
        ids, vector = model.checkpoint.tokenizer.encode(text), model.embed(text)
        assert_array_equal(model.embed(np.array(ids)), vector)
        assert_array_equal(model.embed([ids, text, tuple(ids)]), [vector] * 3)


def test_many_batches_and_threads_keep_their_order(tiny, load, monkeypatch):
    monkeypatch.setattr("fourfold.tasks.reader.TOKENS_AT_ONCE", 100)
    monkeypatch.setattr("fourfold.tasks.reader.CHARACTERS_AT_ONCE", 700)
    model, texts = load(tiny("bert", None)), [CRATES[: 13 * length] for length in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(model.embed(texts), list(pool.map(model.embed, texts)))
