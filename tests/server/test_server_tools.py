"""Tool calls and reasoning, from scripted models whose templates write each known format."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loopback import Parrot, serving, user

from fourfold.server.dialects import DIALECTS, HERMES
from fourfold.server.splitter import Calling, Splitter, Thoughts

PARAMETERS = {
    "type": "object",
    "properties": {"port": {"enum": ["Porto"]}, "code": {"type": "string"}, "seats": {"type": "array"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "book", "description": "Book a ferry", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "wait"}},
]
BOOKING = {"code": "01, a: {b}", "seats": [1, {"near": True}]}
TEXT = json.dumps(BOOKING)

# For each: how its template writes a call, its special tokens, and a model's two calls.
FORMATS = {
    "hermes": (
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
        [],
        f'<tool_call>\n{{"name": "book", "arguments": {TEXT}}}\n</tool_call>\n'
        '<tool_call>{"name": "wait"}</tool_call>',
    ),
    "xml": (
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}<parameter={{ k }}>\n{{ v }}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>",
        ["<tool_call>", "</tool_call>"],
        "<tool_call>\n<function=book>\n<parameter=code>\n01, a: {b}\n</parameter>\n<parameter=seats>\n"
        '[1, {"near": true}]\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=wait>\n</function>\n</tool_call>",
    ),
    "mistral list": (
        "[TOOL_CALLS][{{ f | tojson }}]",
        ["[TOOL_CALLS]"],
        f'[TOOL_CALLS] [{{"name": "book", "arguments": {TEXT}, "id": "a"}}, {{"name": "wait", "arguments": {{}}}}]',
    ),
    "mistral": (
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}",
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        f"[TOOL_CALLS]book[CALL_ID]a1[ARGS]{TEXT}[TOOL_CALLS]wait[ARGS]{{}}",
    ),
    "llama": (
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        ["<|python_tag|>"],
        f'<|python_tag|>{{"name": "book", "parameters": {TEXT}}}; {{"name": "wait", "parameters": {{}}}}',
    ),
    "gemma": (
        '<|tool_call>call:{{ f.name ~ "{" }}{% for k, v in f.arguments | items %}'
        '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>',
        ["<|tool_call>", "<tool_call|>", '<|"|>'],
        '<|tool_call>call:book{code:<|"|>01, a: {b}<|"|>,seats:[1,{near:true}]}<tool_call|>'
        "<|tool_call>call:wait{}<tool_call|>",
    ),
    "deepseek": (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ["<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"],
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>book<｜tool▁sep｜>{TEXT}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>wait\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "dsml": (
        '<｜DSML｜ calls>\n<｜DSML｜ invoke name="{{ f.name }}">{% for k, v in f.arguments | items %}'
        '<｜DSML｜ parameter name="{{ k }}" string="true">{{ v }}</｜DSML｜ parameter>{% endfor %}'
        "</｜DSML｜ invoke></｜DSML｜ calls>",
        ["｜DSML｜"],
        '<｜DSML｜ calls>\n<｜DSML｜ invoke name="book">\n'
        '<｜DSML｜ parameter name="code" string="true">01, a: {b}'
        '</｜DSML｜ parameter>\n<｜DSML｜ parameter name="seats" string="false">'
        '[1, {"near": true}]</｜DSML｜ parameter>\n'
        '</｜DSML｜ invoke>\n<｜DSML｜ invoke name="wait">\n</｜DSML｜ invoke>\n</｜DSML｜ calls>',
    ),
    "unknown": ("CALL {{ f.name }} {{ f.arguments }}", [], ""),
}


def template(call):
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}"
        "{% for call in m.tool_calls %}{% set f = call.function %}" + call + "{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {{ '<think>' if think }}{% endif %}"
    )


@pytest.fixture(scope="module")
def parrots(models):
    return {name: Parrot(models["llama"], template(call), special) for name, (call, special, _) in FORMATS.items()}


@pytest.fixture(scope="module")
def client(parrots):
    with serving(parrots) as client:
        yield client


@pytest.fixture
def ask(client, parrots):
    def both_ways(name, text, **body):
        """The choice, which must be the same whole and as the client puts a stream together."""
        parrots[name].text, completions = text, client.openai.chat.completions
        body = {"model": name, "messages": user("Go"), "tools": TOOLS, "temperature": 0} | body
        with completions.stream(**body) as stream:
            streamed = stream.until_done().current_completion_snapshot.choices[0]
        (whole,) = completions.create(**body).choices
        assert summary(streamed) == summary(whole)
        return whole

    return both_ways


def summary(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "unknown"])
def test_each_format_is_read_and_can_be_sent_back(ask, parrots, name):
    words = "" if name == "llama" else "One moment."
    choice = ask(name, f"<think>\nA ferry?\n</think>\n\n{words}\n{FORMATS[name][2]}")
    assert summary(choice) == ("A ferry?", words, [("book", BOOKING), ("wait", {})], "tool_calls")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "booked"}
    assert summary(ask(name, "Done {a}.", messages=[*user("Go"), choice.message, result])) == (
        "",
        "Done {a}.",
        [],
        "stop",
    )
    assert all(piece in parrots[name].prompt for piece in ("Book a ferry", "01, a: {b}", "tool: booked"))
    assert summary(ask(name, FORMATS[name][2], parallel_tool_calls=False))[2] == [("book", BOOKING)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", 'So <tool_call>{"name": "book", "arguments": {</tool_call> no'),
        ("hermes", '<tool_call>{"name": "sink", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "book", "arguments": {"code": "\\ud800"}}</tool_call>'),
        ("hermes", "a <tool and <think> \n"),
        ("llama", '{"name": "book", "age": 3}'),
    ],
)
def test_what_is_no_call_stays_text(ask, name, text):
    assert summary(ask(name, text)) == ("", text, [], "stop")


def test_tool_choice_none_shows_no_tools(ask, parrots):
    text = FORMATS["hermes"][2]
    assert summary(ask("hermes", text, tool_choice="none")) == ("", text, [], "stop")
    assert "Tools" not in parrots["hermes"].prompt


def test_a_prompt_can_open_the_reasoning(ask):
    choice = ask("hermes", "Hm.</think> Yes.", extra_body={"chat_template_kwargs": {"think": True}})
    assert summary(choice) == ("Hm.", "Yes.", [], "stop")


class Port(pydantic.BaseModel):
    name: Literal["Porto", "Faro"]


class Sail(pydantic.BaseModel):
    to: Port


SAIL = openai.pydantic_function_tool(Sail)  # strict, and its schema refers to its own definitions


@pytest.mark.parametrize("name", ["hermes", "gemma", "llama", "unknown"])
def test_a_model_can_be_made_to_call(ask, name):
    named = {"type": "function", "function": {"name": "Sail"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for tools, choice in (([*TOOLS, SAIL], named), ([SAIL], "required"), ([SAIL, *TOOLS], allowed)):
        reply = ask(name, "I would rather not.", tools=tools, tool_choice=choice)
        (call,) = reply.message.tool_calls
        assert (call.function.name, reply.finish_reason, reply.message.content) == ("Sail", "tool_calls", None)
        Sail.model_validate_json(call.function.arguments)


@pytest.mark.parametrize(
    ("name", "opening"), [("hermes", "Yes <tool_call>"), ("gemma", "<|tool_call>"), ("llama", "{")]
)
def test_a_strict_tool_binds_only_once_a_call_is_opened(ask, name, opening):
    assert summary(ask(name, "No need.", tools=[SAIL])) == ("", "No need.", [], "stop")
    (call,) = ask(name, f"{opening} nonsense" if name != "llama" else "{x", tools=[SAIL]).message.tool_calls
    Sail.model_validate_json(call.function.arguments)


def test_refusals(client):
    def param(**body):
        return client.refusal("chat/completions", **{"model": "hermes", "messages": user("Go")} | body)["param"]

    assert param(model="unknown", tools=TOOLS) == "tool_choice"
    assert param(tool_choice="required") == "tool_choice"
    assert param(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "sink"}}) == "tool_choice"
    assert param(tools=TOOLS * 2) == "tools"
    assert param(tools=TOOLS, response_format={"type": "json_object"}) == "response_format"
    call = {"id": "a", "type": "function", "function": {"name": "book", "arguments": "{"}}
    assert param(messages=[{"role": "assistant", "tool_calls": [call]}]) == "messages[0].tool_calls"


def test_calls_that_a_template_would_drop_are_refused(server):
    call = {"id": "a", "type": "function", "function": {"name": "book", "arguments": "{}"}}
    messages = [*user("Go"), {"role": "assistant", "tool_calls": [call]}]
    assert server.refusal("chat/completions", model="llama", messages=messages)["param"] == "messages[1]"


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "wait"}', "<", "{", " ", "\n", "a"]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join), st.integers(1, 5), st.sampled_from([HERMES, DIALECTS[-1]]))
def test_how_a_reply_is_cut_changes_nothing(models, text, size, dialect):
    calling = Calling(dialect, {"wait": {}})
    fresh = Splitter(models["llama"].checkpoint.tokenizer, Thoughts("<think>", "</think>"), calling, "start")
    whole = fresh.fork().add(text, final=True)
    parts = [fresh.add(text[start : start + size]) for start in range(0, len(text), size)] + [fresh.add("", final=True)]
    assert "".join(each.text for each in parts) == whole.text
    assert "".join(each.reasoning for each in parts) == whole.reasoning
    assert [call for each in parts for call in each.calls] == whole.calls
    if not whole.calls and "<think>" not in text:
        assert whole.text == text
