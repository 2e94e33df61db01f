"""The routes for tasks that OpenAI has none for, and adapters."""

from dataclasses import asdict

import peft
import torch
from loopback import serving
from tiny import TEXT, auto_class


def plain(results):
    return [[asdict(item) for item in each] for each in results]


def field(reply, name):
    assert [each["index"] for each in reply["data"]] == list(range(len(reply["data"])))
    assert reply["usage"]["prompt_tokens"] > 0
    return [each[name] for each in reply["data"]]


def test_classify_tag_and_fill(server, models):
    model, labels = models["classes"], ["tea", "travel"]
    for body, expected in [
        ({"input": TEXT[0]}, model.classify(TEXT[:1])),
        ({"input": [TEXT[:2], TEXT[2]]}, model.classify([tuple(TEXT[:2]), TEXT[2]])),
        ({"input": TEXT, "labels": labels, "multi_label": True}, model.classify(TEXT, labels, multi_label=True)),
    ]:
        assert field(server.post("classify", model="classes", **body), "labels") == plain(expected)
    texts = [*TEXT, " ".join(TEXT * 5)]
    assert field(server.post("tag", model="tags", input=texts), "spans") == plain(models["tags"].tag(texts))
    reply = server.post("fill", model="bert", input="The [MASK] sleeps.", top_k=3)
    assert field(reply, "labels") == plain(models["bert"].fill(["The [MASK] sleeps."], 3))


def test_rerank_has_coheres_and_jinas_shape(server, models):
    expected = models["ranker"].rerank("bees", TEXT, 3)
    reply = server.post("rerank", model="ranker", query="bees", documents=[{"text": TEXT[0]}, *TEXT[1:]], top_n=3)
    assert reply["results"] == [
        {"index": each.index, "relevance_score": each.score, "document": {"text": TEXT[each.index]}}
        for each in expected
    ]
    assert reply["scale"] == models["ranker"].rerank_scale
    bare = server.post("rerank", model="ranker", query="bees", documents=TEXT, return_documents=False)["results"]
    assert [each.keys() for each in bare] == [{"index", "relevance_score"}] * len(TEXT)
    newer = server.http.post("/v2/rerank", json={"model": "ranker", "query": "bees", "documents": TEXT, "top_n": 3})
    assert newer.json()["results"] == reply["results"]


def test_answer_by_pointing_or_by_writing(server, models):
    for name in ("spans", "t5"):
        for question, context in [("Who?", TEXT[1]), ("Who?", TEXT[:2]), (["Who?", "When?"], TEXT[0])]:
            expected = models[name].answer(question, context, 2, max_tokens=4)
            expected = [expected] if isinstance(question, str) and isinstance(context, str) else expected
            reply = server.post("answer", model=name, question=question, context=context, top_k=2, max_tokens=4)
            assert field(reply, "spans") == plain(expected)


def test_translate_summarize_and_score(server, models):
    model, options = models["llama"], {"max_tokens": 5, "temperature": 0}
    reply = server.post("translate", model="llama", input=TEXT[:2], source="en", target="fr", **options)
    assert field(reply, "text") == [each.text for each in model.translate(TEXT[:2], "en", "fr", **options)]
    reply = server.post("summarize", model="t5", input=TEXT[0], **options)
    expected = models["t5"].summarize(TEXT[0], **options)
    assert (field(reply, "text"), reply["usage"]["completion_tokens"]) == ([expected.text], len(expected.token_ids))
    assert server.post("summarize", model="t5", input=" ")["data"][0]["text"] == ""
    reply = server.post("score", model="llama", input=TEXT[:2], given="Tea")
    assert field(reply, "logprobs") == [each.logprobs for each in model.score(TEXT[:2], "Tea")]


def test_a_served_model_still_streams_as_a_library(server, models):
    options = {"max_tokens": 8, "temperature": 0}
    assert "".join(models["llama"].stream("Tea", **options)) == models["llama"].generate("Tea", **options).text


def test_p19_each_request_names_its_adapter(models, llama_folder, tmp_path):
    model, prompt = models["llama"], list(range(5, 205))
    for seed, name in enumerate("ab"):
        torch.manual_seed(seed)
        settings = peft.LoraConfig(r=3, lora_alpha=9, target_modules=["v_proj"], init_lora_weights=False)
        peft.get_peft_model(auto_class("llama").from_pretrained(llama_folder), settings).save_pretrained(
            tmp_path / name
        )
    folders = {"a": tmp_path / "a", "b": tmp_path / "b", "base": None}
    options = {"max_tokens": 8, "temperature": 0}
    expected = {name: model.generate(prompt, adapter=each, **options).token_ids for name, each in folders.items()}
    assert len(set(map(tuple, expected.values()))) == 3
    with serving({"base": model}, {name: ("base", folders[name]) for name in "ab"}) as client:
        for name in [*folders] * 2:
            reply = client.post("completions", model=name, prompt=prompt, return_token_ids=True, **options)
            assert (reply["model"], reply["choices"][0]["token_ids"]) == (name, expected[name])
        vector = client.post("embeddings", model="b", input="Tea")["data"][0]["embedding"]
        assert vector == model.embed("Tea", adapter=folders["b"]).tolist() != model.embed("Tea").tolist()
        assert [(each.id, each.parent) for each in client.openai.models.list()][1:] == [("a", "base"), ("b", "base")]
        # A request can name neither an adapter's folder nor a model's.
        for folder in (folders["a"], llama_folder):
            client.refusal("completions", 404, model=str(folder), prompt="Tea")
        assert client.refusal("completions", prompt="Tea", adapter=str(folders["a"]))["param"] == "adapter"
