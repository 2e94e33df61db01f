"""Any mix of plausible parameters is answered or refused, and a stream says what the whole answer does."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loopback import error_of

EXAMPLES = 40

WORDS = st.text("ae t.é🦊<s>\x00", max_size=12)
SCHEMAS = st.sampled_from(
    [{}, {"type": "integer"}, {"enum": ["a", "é"]}, {"$ref": "#"}, {"type": "string", "pattern": "("}]
)
OPTIONS = {
    "temperature": st.sampled_from([0, 1e-8, 0.5, 1e9]),
    "top_p": st.sampled_from([0, 1e-9, 0.5]),
    "n": st.integers(1, 3),
    "stop": st.lists(st.text("ae t", min_size=1, max_size=2), max_size=2),
    "min_tokens": st.integers(0, 4),
    "no_repeat_ngram_size": st.integers(0, 2),
    "presence_penalty": st.floats(-2, 2),
    "logit_bias": st.dictionaries(st.sampled_from(["0", "2", "200", "330"]), st.sampled_from([-100, 5, 100])),
    "ignore_eos": st.booleans(),
    "return_token_ids": st.booleans(),
    "beams": st.integers(1, 3),
    "response_format": SCHEMAS.map(lambda schema: {"type": "json_schema", "json_schema": {"schema": schema}}),
}
COMMON = {"model": st.sampled_from(["llama", "ced", "t5"]), "seed": st.integers(), "max_tokens": st.integers(1, 12)}
MESSAGES = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "developer"]), "content": WORDS})
ROUTES = {
    "chat/completions": (
        {"messages": st.lists(MESSAGES, min_size=1, max_size=3)},
        {"logprobs": st.just(True), "top_logprobs": st.integers(0, 2)},
    ),
    "completions": (
        {"prompt": WORDS | st.lists(WORDS, min_size=1, max_size=2) | st.lists(st.integers(0, 330), min_size=1)},
        {"logprobs": st.integers(0, 2), "echo": st.booleans()},
    ),
}


def joined(choices):
    """For each index: the text, the log-probabilities, the token ids and the reason."""
    found = {}
    for choice in choices:
        said, logprobs = choice.get("delta") or choice.get("message") or {}, choice["logprobs"] or {}
        parts = [
            said.get("content") or choice.get("text", ""),
            logprobs.get("content", logprobs.get("text_offset", [])),
        ]
        parts += [choice.get("token_ids", []), choice["finish_reason"] or ""]
        before = found.get(choice["index"], ["", [], [], ""])
        found[choice["index"]] = [old + new for old, new in zip(before, parts, strict=True)]
    return found


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_stream_adds_up_to_the_whole(server, route, data):
    required, optional = ROUTES[route]
    options = OPTIONS | optional
    names = data.draw(st.lists(st.sampled_from(sorted(options)), max_size=5))
    body = data.draw(st.fixed_dictionaries(COMMON | required | {name: options[name] for name in names}))
    response = server.http.post(f"/v1/{route}", json=body)
    if response.status_code != 200:
        error_of(response, 400)
        return
    *events, last = server.events(route, stream_options={"include_usage": True}, **body)
    whole = response.json()
    assert joined(choice for event in events for choice in event["choices"]) == joined(whole["choices"])
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
