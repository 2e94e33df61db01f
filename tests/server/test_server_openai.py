"""The official client against the server, with the library's own results as the reference."""

import base64
import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from loopback import Parrot, serving, user
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tiny import TEXT

from fourfold.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

WRITERS = ["llama", "ced", "t5"]


@pytest.fixture(scope="module")
def parrot(models):
    model = Parrot(models["llama"])
    with serving({"parrot": model}) as client:
        yield model, client


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.9, "top_p": 0.8, "seed": 3, "n": 3}])
def test_completions_are_the_librarys_whole_or_streamed(server, models, name, options):
    options = options | {"max_tokens": 12}
    groups = [each if isinstance(each, list) else [each] for each in models[name].generate(TEXT[:2], **options)]
    expected = [(each.text, each.finish_reason) for group in groups for each in group]
    whole = Completion.model_validate(server.post("completions", model=name, prompt=TEXT[:2], **options))
    assert [(each.text, each.finish_reason) for each in whole.choices] == expected
    assert [each.index for each in whole.choices] == list(range(len(expected)))
    assert whole.usage.prompt_tokens == sum(group[0].prompt_tokens for group in groups)
    assert whole.usage.completion_tokens == sum(len(each.token_ids) for group in groups for each in group)
    *chunks, last = server.openai.completions.create(
        model=name, prompt=TEXT[:2], stream=True, stream_options={"include_usage": True}, **options
    )
    pieces = [[chunk.choices[0] for chunk in chunks if chunk.choices[0].index == n] for n in range(len(expected))]
    assert [("".join(each.text for each in own), own[-1].finish_reason) for own in pieces] == expected
    assert not last.choices and last.usage.total_tokens == whole.usage.total_tokens


@pytest.mark.parametrize("name", WRITERS)
def test_chat_is_the_librarys_whole_or_streamed(server, models, name):
    options, model = {"max_tokens": 12, "temperature": 1, "seed": 5, "n": 2}, models[name]
    expected = model.generate(TEXT[0], **options) if name == "t5" else model.chat(user(TEXT[0]), **options)
    body = {"model": name, "messages": user([{"type": "text", "text": TEXT[0]}]), **options}
    whole = ChatCompletion.model_validate(server.post("chat/completions", **body))
    with server.openai.chat.completions.stream(**body) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for result in (whole, streamed):
        found = [(each.message.role, each.message.content, each.finish_reason) for each in result.choices]
        assert found == [("assistant", each.text, each.finish_reason) for each in expected]
    assert len({ChatCompletionChunk.model_validate(each).id for each in server.events("chat/completions", **body)}) == 1


def test_beams_and_token_ids(server, models):
    options = {"beams": 3, "n": 2, "max_tokens": 6}
    expected = [(each.text, each.token_ids) for each in models["t5"].generate([5, 6, 7, 1], **options)]
    body = {"model": "t5", "prompt": [5, 6, 7, 1], "return_token_ids": True, **options}
    streamed = [event["choices"][0] for event in server.events("completions", **body)]
    for choices in (server.post("completions", **body)["choices"], streamed):
        assert [(each["text"], each["token_ids"]) for each in choices] == expected


def test_p16_the_library_the_command_and_the_server_build_one_prompt(server, models, llama_folder, capsys):
    model, seen = models["llama"], []
    tokenizer, prepare = model.checkpoint.tokenizer, model.engine.prepare
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.engine, "prepare", lambda ids, *rest: (seen.extend(ids), prepare(ids, *rest))[1])
        patch.setattr("fourfold.load", lambda *source, **options: model)
        model.chat(user("Tea"), max_tokens=1)
        assert main(["chat", str(llama_folder), "Tea", "--max-tokens", "1"]) == 0
        reply = server.post("chat/completions", model="llama", messages=user("Tea"), max_completion_tokens=1)
    bos = tokenizer.backend.token_to_id("<s>")
    assert seen == [[bos, *tokenizer.encode("user: Tea\nassistant:", special_tokens=False)]] * 3
    assert reply["usage"]["prompt_tokens"] == len(seen[0])


@pytest.mark.parametrize("spelling", ["whole words", "letter by letter"])
def test_p15_no_chunk_carries_a_stop_string(parrot, spelling):
    model, client = parrot
    text, encode = "a, b END OF LIST c", model.checkpoint.tokenizer.encode
    model.text = text if spelling == "whole words" else [token for letter in text for token in encode(letter, False)]
    body = {"messages": user("List"), "stop": "END OF LIST", "logprobs": True}
    choices = [event["choices"][0] for event in client.events("chat/completions", **body)]
    assert "".join(each["delta"].get("content", "") for each in choices) == "a, b "
    assert "".join(entry["token"] for each in choices[1:] for entry in each["logprobs"]["content"]) == "a, b "
    assert [each["finish_reason"] for each in choices] == [None] * (len(choices) - 1) + ["stop"]
    (whole,) = client.post("chat/completions", **body)["choices"]
    assert (whole["message"]["content"], whole["finish_reason"]) == ("a, b ", "stop")


def test_p14_characters_arrive_whole_and_their_bytes_join(parrot):
    model, client = parrot
    model.text = "a 🦊\u2028b"
    chunks = list(
        client.openai.chat.completions.create(model="parrot", messages=user("Hi"), stream=True, logprobs=True)
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == model.text
    entries = [entry for chunk in chunks[1:] for entry in chunk.choices[0].logprobs.content]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == model.text


def test_logprobs_are_the_librarys(server, models):
    options, chat = {"max_tokens": 6, "temperature": 0, "min_tokens": 6}, {"logprobs": True, "top_logprobs": 3}
    expected = models["llama"].chat(user("Tea"), logprobs=3, **options).logprobs
    reply = server.post("chat/completions", model="llama", messages=user("Tea"), **chat, **options)
    found = ChatCompletion.model_validate(reply).choices[0].logprobs.content
    assert [(each.token, each.logprob) for each in found] == [(each.text, each.logprob) for each in expected]
    assert [[top.logprob for top in each.top_logprobs] for each in found] == [
        [top.logprob for top in each.top] for each in expected
    ]


def test_echo_scores_the_prompt(server, models):
    expected = models["llama"].score(TEXT[0])
    create = server.openai.completions.create
    (only,) = create(model="llama", prompt=TEXT[0], echo=True, logprobs=1, max_tokens=0).choices
    assert only.text == TEXT[0] and only.logprobs.token_logprobs[0] is None
    assert only.logprobs.token_logprobs[1:] == expected.logprobs
    best = models["llama"].logits(models["llama"].checkpoint.tokenizer.encode(TEXT[0]))[:-1].astype(float)
    highest = best.max(1) - np.log(np.exp(best).sum(1))
    assert [max(top.values()) for top in only.logprobs.top_logprobs[1:]] == pytest.approx(highest, abs=1e-5)
    places = zip(only.logprobs.tokens[1:], only.logprobs.text_offset[1:], strict=True)
    assert all(TEXT[0].startswith(token, place) for token, place in places)
    (more,) = create(model="llama", prompt=TEXT[0], echo=True, logprobs=0, max_tokens=3, temperature=0).choices
    assert more.text == TEXT[0] + models["llama"].generate(TEXT[0], max_tokens=3, temperature=0).text
    assert more.logprobs.text_offset[len(only.logprobs.tokens)] == len(TEXT[0])


def test_penalties_and_biases_follow_openais_formula(server, models):
    prompt, frequency, presence, bias = [0, 50, 60], 0.7, -1.5, {"7": 1.5, "2": -100}
    tokens = []
    for _ in range(20):
        row = models["llama"].logits(prompt + tokens)[-1].copy()
        counts = np.bincount(tokens, minlength=len(row))
        row[list(map(int, bias))] += list(bias.values())
        tokens.append(int((row - counts * frequency - (counts > 0) * presence).argmax()))
    options = {"frequency_penalty": frequency, "presence_penalty": presence, "logit_bias": bias, "max_tokens": 20}
    reply = server.post("completions", model="llama", prompt=prompt, temperature=0, return_token_ids=True, **options)
    assert reply["choices"][0]["token_ids"] == tokens and len(set(tokens)) < len(tokens)


def test_structured_output(server, models):
    class Ferry(pydantic.BaseModel):
        port: Literal["Lisbon", "Porto"]
        late: bool

    body = {"model": "llama", "messages": user("Ferry?"), "temperature": 1, "seed": 1}
    assert isinstance(
        server.openai.chat.completions.parse(response_format=Ferry, **body).choices[0].message.parsed, Ferry
    )
    closes = {str(models["llama"].checkpoint.tokenizer.backend.token_to_id("}")): 100}
    reply = server.post("chat/completions", response_format={"type": "json_object"}, logit_bias=closes, **body)
    assert isinstance(json.loads(reply["choices"][0]["message"]["content"]), dict)


def test_ignore_eos_writes_to_the_limit(parrot):
    model, client = parrot
    model.text = "Tea"
    assert client.post("completions", prompt="a", max_tokens=9)["choices"][0]["finish_reason"] == "stop"
    assert client.post("completions", prompt="a", max_tokens=9, ignore_eos=True)["usage"]["completion_tokens"] == 9


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_p24_base64_and_floats_are_equal(server, models, name):
    expected, create = models[name].embed(TEXT), server.openai.embeddings.create
    floats = CreateEmbeddingResponse.model_validate(server.post("embeddings", model=name, input=TEXT))
    assert [each.embedding for each in floats.data] == expected.tolist()
    assert [each.embedding for each in create(model=name, input=TEXT).data] == expected.tolist()
    packed = create(model=name, input=TEXT[0], encoding_format="base64", dimensions=48).data[0].embedding
    assert base64.b64decode(packed) == expected[0].astype("<f4").tobytes()
    assert floats.usage.prompt_tokens == sum(map(len, models[name].checkpoint.tokenizer.encode_batch(TEXT)))
    assert server.refusal("embeddings", model=name, input="Tea", encoding_format="int8")["param"] == "encoding_format"


def test_models(server, models):
    assert [each.id for each in server.openai.models.list()] == list(models)
    assert server.openai.models.retrieve("ranker").tasks == ["rerank", "classify", "embed"]
    with pytest.raises(openai.NotFoundError) as raised:
        server.openai.chat.completions.create(model="gpt", messages=user("Hi"))
    assert raised.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"audio": {"voice": "a"}}, "audio", "not supported"),
        ({"store": True}, "store", "must be False"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "takes no"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "takes no"),
        ({"temperature": -1}, "temperature", "from 0"),
        ({"temperature": "1"}, "temperature", "a valid number"),
        ({"top_p": 1.5}, "top_p", "from 0 to 1"),
        ({"n": 0}, "n", "greater than or equal to 1"),
        ({"stop": ["a"] * 33}, "stop", "at most 32 items"),
        ({"stop": [1]}, "stop[0]", "a valid string"),
        ({"logit_bias": {"9999": 1}}, "logit_bias", "below 340"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"stream_options": {"include_usage": True}}, "stream_options", "stream"),
        ({"max_tokens": 3000}, None, "context of 2048"),
        ({"messages": []}, "messages", "a list of 1 or more"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ({"messages": user([{"type": "image_url", "image_url": {}}])}, "messages[0].content[0].image_url", "supported"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}}, "json_schema", "cannot"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "no place for tools"),
        ({"model": "bert"}, None, "bert is an encoder"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, change, param, words):
    with pytest.raises(openai.BadRequestError) as raised:
        server.openai.chat.completions.create(model="llama", messages=user("Hi"), stream=False, extra_body=change)
    error = raised.value
    assert (error.param, error.type) == (param, "invalid_request_error") and words in error.body["message"]
    assert (error.code == "context_length_exceeded") == ("max_tokens" in change)


def test_other_routes_refuse_too(server):
    assert server.refusal("completions", model="llama", prompt="a", suffix="b")["param"] == "suffix"
    assert server.refusal("completions", model="llama", prompt="a", best_of=2)["param"] == "best_of"
    assert server.refusal("completions", model="t5", prompt="a", echo=True)["param"] == "echo"
    assert "340" in server.refusal("completions", model="llama", prompt=[340])["message"]
    assert server.refusal("embeddings", model="bert", input="a", dimensions=8)["param"] == "dimensions"
    assert server.refusal("embeddings", input="a")["param"] == "model"
