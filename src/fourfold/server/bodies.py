"""What each route accepts. A field that is not listed here is refused, and null is the same as absent.

The ranges of generation options are the library's to check.
"""

from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]  # or a million bad items would each be explained
Some = Annotated[list[T], Field(min_length=1, fail_fast=True)]
Count = Annotated[int, Field(ge=1)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(max_length=1024)]
Prompts = str | Some[str] | Some[int] | Some[Some[int]]
Texts = str | Some[str]

INPUTS = ("input", "prompt", "documents", "question", "context", "given")  # fields that hold one input, or a list


def input_count(value: Any) -> int:
    """A list of token ids is one input."""
    return len(value) if isinstance(value, list) and value and not isinstance(value[0], int) else 1


def listed(value: Any) -> list[Any]:
    """One text, or one text's token ids, becomes a list of one."""
    return [value] if isinstance(value, str) or isinstance(value[0], int) else value


class Fields(BaseModel):
    # A string with any constraint is also checked for halves of surrogate pairs, which JSON can spell.
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, str_min_length=0)

    @model_validator(mode="before")
    @classmethod
    def _known(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        if not given.keys() <= (known := _field_names(cls)):
            name = next(name for name in given if name not in known)
            raise PydanticCustomError("unsupported", "not supported", {"name": ascii(name[:100])[1:-1]})
        return given


@cache
def _field_names(kind: type[Fields]) -> set[str]:
    return {field.alias or name for name, field in kind.model_fields.items()}


class Body(Fields):
    model: str | None = Field(None, description="May be left out if one model is served.")
    user: str | None = Field(None, description="A label, which changes nothing.")
    cache_salt: str | None = Field(None, description="Cached prefixes are shared only within one salt and one key.")

    def has_several_inputs(self) -> bool:
        return any(input_count(vars(self).get(name)) > 1 for name in INPUTS)


class Options(Body):
    """The library's generation options, under its own names."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=32)] | None = None
    beams: Annotated[int, Field(ge=1, le=16)] | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=1024)] | None = None

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set & _OPTIONS}


_OPTIONS = Options.model_fields.keys() - Body.model_fields.keys()


class Schema(Fields):
    name: str | None = None
    description: str | None = None
    value: dict[str, Any] = Field(alias="schema")
    strict: bool | None = Field(None, description="A schema is always followed strictly.")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class Writing(Options):
    n: Annotated[int, Field(ge=1, le=128)] = 1
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    ignore_eos: bool = False
    return_token_ids: bool = False


class Completion(Writing):
    prompt: Prompts
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = Field(None, description="Only the same as n.")
    suffix: Literal[""] = ""


class Part(Fields):
    type: Literal["text"]
    text: str


class CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = Field(None, description="The openai client's own copy of the arguments.")


class ToolCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] | None = None
    parsed: Any = Field(None, description="The openai client's own copy of the content.")


class Function(Fields):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class Name(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"]
    function: Name


class Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: Some[NamedTool]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Chat(Writing):
    messages: Some[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: Annotated[Items[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, description="Only where the chat template reads it.")
    chat_template_kwargs: Annotated[dict[str, Any], Field(max_length=32)] = {}
    modalities: Items[Literal["text"]] | None = None
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, Any] | None = Field(None, description="Labels, which change nothing.")
    prompt_cache_key: str | None = Field(None, description="A label, which changes nothing.")
    safety_identifier: str | None = Field(None, description="A label, which changes nothing.")


class Embed(Body):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = Field(None, description="Only the model's own.")
    prompt: str | None = None
    truncate: bool = False


class Document(Fields):
    text: str


class Rerank(Body):
    query: str
    documents: Some[str | Document]
    top_n: Count | None = None
    return_documents: bool = True
    truncate: bool = False


class Classify(Body):
    input: str | Some[str | Annotated[list[str], Field(min_length=2, max_length=2)]]
    labels: Some[str] | None = None
    hypothesis_template: str | None = None
    multi_label: bool | None = None
    truncate: bool = False


class Tag(Body):
    input: Texts


class Fill(Body):
    input: Texts
    top_k: Annotated[int, Field(ge=1, le=100)] = 5


class Answer(Body):
    question: Texts
    context: Texts
    top_k: Annotated[int, Field(ge=1, le=16)] = 1
    max_tokens: Annotated[int, Field(le=1024)] | None = None


class Summarize(Options):
    input: Texts


class Translate(Summarize):
    source: str | None = None
    target: str | None = None


class Score(Body):
    input: Prompts
    given: Texts | None = None
