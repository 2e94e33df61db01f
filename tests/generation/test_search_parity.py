"""Greedy and beam search give transformers' tokens, over many mixes of options."""

import random

import numpy as np
import pytest
import torch
from engines import engine_of, theirs

from fourfold.errors import CheckpointError, InputError
from fourfold.tasks.generate import generate

THEIR_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "beams": "num_beams"}
THEIR_NAMES |= {"n": "num_return_sequences"}


def their_tokens(model, prompt, settings):
    ids = torch.tensor([prompt])
    rows = model.generate(ids, attention_mask=torch.ones_like(ids), **settings).tolist()
    ends = np.ravel(settings.get("eos_token_id", model.generation_config.eos_token_id))
    rows = [row[1 if model.config.is_encoder_decoder else len(prompt) :] for row in rows]
    return [row[: next((place + 1 for place, token in enumerate(row) if token in ends), None)] for row in rows]


def random_case(rng, likely):
    """The caller's options and the checkpoint's settings. `likely` are tokens that the model often writes."""
    beams = rng.choice([1, 1, 2, 3, 5])
    options = {"max_tokens": rng.randint(4, 20), "beams": beams}
    some = {"repetition_penalty": rng.choice([0.8, 1.4]), "no_repeat_ngram_size": rng.randint(1, 3), "min_tokens": 3}
    if beams > 1:
        options |= {"n": rng.randint(1, beams), "early_stopping": rng.choice([True, False, "never"])}
        options["length_penalty"] = rng.choice([-1.0, 0.0, 0.6, 1.0, 2.0])
    a, b, c, d, e = rng.sample(likely, 5)
    rare = {
        "forced_bos_token_id": 7,
        "forced_eos_token_id": a,
        "min_length": 9,
        "suppress_tokens": [c],
        "begin_suppress_tokens": [d],
        "bad_words_ids": [[e], [a], [d, d], [d, b]],
        "encoder_no_repeat_ngram_size": rng.randint(1, 2),
        "renormalize_logits": True,
    }
    options |= {name: value for name, value in some.items() if rng.random() < 0.4}
    stated = {name: value for name, value in rare.items() if rng.random() < 0.25}
    return options, stated | {"eos_token_id": rng.choice([a, [a, b]])}


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bart"])
def test_tokens_equal_transformers(tiny, family):
    rng, model, reasons = random.Random(family), theirs(tiny(family), family), set()
    for _ in range(25):
        prompt = [rng.randrange(5, 300) for _ in range(rng.choice([1, 4, 15, 30]))]
        (plain,) = generate(engine_of(tiny(family)), [prompt], max_tokens=10, min_tokens=10, no_repeat_ngram_size=1)
        options, stated = random_case(rng, [token for token in plain.token_ids if token > 7])
        (ours,) = generate(engine_of(tiny(family), generation=stated), [prompt], **options)
        ours = ours if isinstance(ours, list) else [ours]
        settings = stated | {THEIR_NAMES.get(name, name): value for name, value in options.items()}
        assert [result.token_ids for result in ours] == their_tokens(model, prompt, settings), settings
        reasons |= {result.finish_reason for result in ours}
    assert reasons == {"stop", "length"}


@pytest.mark.parametrize("search", [{}, {"beams": 3}, {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.5}])
def test_logprobs_are_the_models_own(tiny, search):
    prompt = [0, 40, 50, 60]
    (result,) = generate(engine_of(tiny("llama")), [prompt], max_tokens=6, min_tokens=6, logprobs=3, **search)
    with torch.no_grad():
        logits = theirs(tiny("llama"), "llama")(torch.tensor([prompt + result.token_ids])).logits
    for entry, token, row in zip(result.logprobs, result.token_ids, logits[0, 3:-1].log_softmax(1), strict=True):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token].item(), abs=1e-4))
        assert [other.token_id for other in entry.top] == row.topk(3).indices.tolist()
        assert [other.logprob for other in entry.top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "edge", [{"temperature": 0}, {"temperature": 1e-8}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}], ids=str
)
def test_p17_the_edges_of_sampling_are_greedy(tiny, edge):
    greedy = generate(engine_of(tiny("llama")), ["The cat"], max_tokens=20)
    sampler = engine_of(tiny("llama"), generation={"do_sample": True, "temperature": 1.5})
    assert generate(sampler, ["The cat"], max_tokens=20, **edge) == greedy
    assert generate(sampler, ["The cat"], max_tokens=20, seed=0) != greedy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_p": 1.5}, "top_p must be a number from 0 to 1, not 1.5"),
        ({"top_k": 2.5}, "top_k must be a whole number"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"max_tokens": True}, "max_tokens must be"),
        ({"max_tokens": 149}, r"prompt \(2 tokens\) plus max_tokens \(149\) exceeds this model's context of 150"),
        ({"max_tokens": 3, "min_tokens": 4}, "exceeds max_tokens"),
        ({"stop": ["a", ""]}, "stop must be"),
        ({"early_stopping": 1}, "early_stopping must be"),
        ({"n": 10**9}, "n must be"),
        ({"beams": 2, "n": 3}, "exceeds beams"),
        ({"beams": 2, "temperature": 1}, "does not sample"),
        ({"max_new_tokens": 5}, "Use max_tokens"),
        ({"colour": 1}, "no generation option called 'colour'"),
    ],
)
def test_p17_a_bad_option_is_a_clear_error(tiny, options, message):
    with pytest.raises(InputError, match=message):
        generate(engine_of(tiny("llama")), [[5, 6]], **options)


def test_p18_the_checkpoints_settings_are_the_defaults_and_arguments_win(tiny):
    """A decoder that starts at 2 with a forced first token of 0 writes 0 and then real words."""
    stated = {"forced_bos_token_id": 0, "num_beams": 3, "max_length": 12, "min_length": 12, "no_repeat_ngram_size": 2}
    engine, model, prompt = engine_of(tiny("bart"), generation=stated), theirs(tiny("bart"), "bart"), [0, 50, 60, 2]
    (result,) = generate(engine, [prompt])
    assert [result.token_ids] == their_tokens(model, prompt, stated)
    assert (result.token_ids[0], len(result.token_ids), result.finish_reason) == (0, 11, "length")
    (result,) = generate(engine, [prompt], beams=1, max_tokens=15, min_tokens=15, no_repeat_ngram_size=0)
    explicit = {"forced_bos_token_id": 0, "max_new_tokens": 15, "min_new_tokens": 15}
    assert [result.token_ids] == their_tokens(model, prompt, explicit)


def test_p18_a_setting_that_would_change_the_output_is_reported(tiny):
    engine = engine_of(tiny("llama"), generation={"typical_p": 0.5, "num_beam_groups": 1})
    generate(engine, [[5]], max_tokens=1)  # it changes only sampling
    with pytest.raises(CheckpointError, match=r"typical_p=0\.5"):
        generate(engine, [[5]], temperature=1)
    unsupported = [{"sequence_bias": [[[5], 2.0]]}, {"num_beams": 2, "do_sample": True}]
    wrong = [{"forced_bos_token_id": 999}, {"bad_words_ids": 5}, {"bad_words_ids": [5]}, {"do_sample": "false"}]
    for stated in unsupported + wrong:
        with pytest.raises(CheckpointError, match=next(iter(stated))):
            generate(engine_of(tiny("llama"), generation=stated), [[5]])


def test_the_old_default_of_twenty_tokens_cuts_nothing(tiny):
    (result,) = generate(engine_of(tiny("t5"), generation={"max_length": 20, "eos_token_id": None}), [[5] * 100])
    assert (len(result.token_ids), result.finish_reason) == (300, "length")
