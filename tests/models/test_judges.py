"""The official SDKs as judges: our requests fit their types, and they and we read a stream alike."""

import collections.abc
import contextlib
import dataclasses
import json
import pkgutil
import types
import typing

import botocore.session
import botocore.validate
import pydantic
import pytest
import typing_extensions
from helpers import PNG, collect, every_wire, of_type, pdf_of

from turnwheel import Agent, Document, Image, Limits, Usage
from turnwheel.testing import Reply, call

pytestmark = pytest.mark.xdist_group("judges")  # the SDKs take seconds to import, so only one worker does
TYPES = {
    "anthropic": "anthropic.types.message_create_params:MessageCreateParamsStreaming",
    "openai-chat": "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming",
    "openai": "openai.types.responses.response_create_params:ResponseCreateParamsStreaming",
}


def fits(value, kind):
    """Stricter than pydantic, which checks an Iterable lazily and lets unknown keys through."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Annotated, typing.Required, typing.NotRequired):
        return fits(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, option) for option in arguments)
    if origin is typing.Literal:
        return value in arguments
    if typing_extensions.is_typeddict(kind):
        fields = typing.get_type_hints(kind, include_extras=True)
        required = {name for name, field in fields.items() if typing.get_origin(field) is typing.Required}
        return (
            isinstance(value, dict)
            and required <= value.keys() <= fields.keys()
            and all(fits(value[k], fields[k]) for k in value)
        )
    if origin is dict:
        return isinstance(value, dict) and all(fits(item, arguments[1]) for item in value.values())
    if origin and issubclass(origin, collections.abc.Iterable):
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    return isinstance(kind, type) and isinstance(value, (int, float) if kind is float else kind)


def fits_gemini(body):
    """Google's types refuse unknown keys."""
    from google import genai

    kinds = {
        "contents": list[genai.types.Content],
        "systemInstruction": genai.types.Content,
        "tools": list[genai.types.Tool],
        "toolConfig": genai.types.ToolConfig,
        "generationConfig": genai.types.GenerationConfig,
    }
    try:
        return all(pydantic.TypeAdapter(kinds[key]).validate_json(json.dumps(value)) for key, value in body.items())
    except (KeyError, pydantic.ValidationError):
        return False


def fits_bedrock(body):
    operation = botocore.session.Session().get_service_model("bedrock-runtime").operation_model("ConverseStream")
    return not botocore.validate.ParamValidator().validate(body | {"modelId": "m"}, operation.input_shape).has_errors()


def is_accepted(request, changes=None):
    body = request.body | (changes or {})
    judge = {"google": fits_gemini, "bedrock": fits_bedrock}.get(request.wire)
    return judge(body) if judge else fits(body, pkgutil.resolve_name(TYPES[request.wire]))


@dataclasses.dataclass
class Sight:
    label: str


async def snap(label: str) -> list:
    return [label, Image.from_bytes(PNG), Document.from_bytes(pdf_of("Plan"), "floor.plan 2.pdf")]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("openai-chat:test-model", {}),
        ("openai-chat:gpt-4.1", {"temperature": 0.5}),
        ("openai:gpt-5.6", {}),
        ("azure:my-deployment", {"provider_tools": ["web_search", "code_execution"], "output_mode": "native"}),
        ("anthropic:claude-sonnet-5-5", {}),
        ("anthropic:claude-haiku-4-5", {"provider_tools": ["web_search", "code_execution"], "thinking": 2000}),
        ("google:gemini-3.5-flash", {"temperature": 0.5}),
        ("google:gemini-3.5-flash", {"provider_tools": ["web_search", "code_execution"]}),
        ("vertex:gemini-2.5-pro", {}),
        ("bedrock:us.anthropic.claude-sonnet-5-5", {}),
        ("bedrock:us.amazon.nova-2-lite-v1:0", {"provider_tools": ["web_search"], "temperature": 0.5}),
        ("bedrock:meta.llama4-scout-17b-instruct-v1:0", {}),
    ],
)
async def test_our_requests_fit_the_official_types(provider, name, settings):
    thinking = None if name.startswith("openai-chat") else "Hm."  # `reasoning_content` is not OpenAI's own
    model = provider.model(*name.split(":", 1), effort="high", max_output_tokens=4000, **settings)
    calls, answer = [call("snap", label="a"), call("nope")], '{"label": "a"}'
    requests = provider.script(Reply("Looking.", calls, thinking), answer, answer)
    agent = Agent(model, tools=[snap], instructions="Be brief.", limits=Limits(steps=2), output=Sight)
    await agent.run(["Look.", Image.from_bytes(PNG)], session_id="s")
    assert (await agent.run([Document.from_bytes(pdf_of("Bill"))], session_id="s")).output == Sight("a")
    for request in requests:
        assert is_accepted(request), request.body
    history = next(key for key in ("input", "messages", "contents") if key in requests[-1].body)
    for wrong in ({"seq": 1}, {history: [{"role": "user", "content": "x", "seq": 1}]}, {"stream": "yes"}):
        assert not is_accepted(requests[-1], wrong)


def read_with_genai(url):
    from google import genai

    with genai.Client(api_key="x", http_options={"base_url": url}) as sdk:
        chunks = list(sdk.models.generate_content_stream(model="judge", contents="Go."))
    parts = [part for chunk in chunks for part in chunk.parts]
    calls = [(each.id, each.name, each.args) for part in parts if (each := part.function_call)]
    counts = chunks[-1].usage_metadata
    usage = Usage(counts.prompt_token_count, counts.candidates_token_count, counts.cached_content_token_count)
    return "".join(part.text for part in parts if part.text and not part.thought), calls, usage


def read_with_botocore(url):
    keys = {"aws_access_key_id": "x", "aws_secret_access_key": "x"}
    sdk = botocore.session.Session().create_client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    with contextlib.closing(sdk):
        hello = [{"role": "user", "content": [{"text": "Go."}]}]
        events = list(sdk.converse_stream(modelId="judge", messages=hello)["stream"])
    text, calls = "", []
    for event in events:
        if use := event.get("contentBlockStart", {}).get("start", {}).get("toolUse"):
            calls.append([use["toolUseId"], use["name"], ""])
        delta = event.get("contentBlockDelta", {}).get("delta", {})
        text += delta.get("text", "")
        if "toolUse" in delta:
            calls[-1][2] += delta["toolUse"]["input"]
    counts = events[-1]["metadata"]["usage"]
    cached = counts["cacheReadInputTokens"], counts["cacheWriteInputTokens"]
    usage = Usage(counts["inputTokens"] + sum(cached), counts["outputTokens"], *cached)
    return text, [(id, name, json.loads(arguments)) for id, name, arguments in calls], usage


def read_with_sdk(wire, url):
    """The text, the calls and the usage."""
    import anthropic
    import openai

    if wire in ("google", "bedrock"):
        return (read_with_genai if wire == "google" else read_with_botocore)(url)
    hello = {"model": "judge", "messages": [{"role": "user", "content": "Go."}]}
    if wire == "anthropic":
        with (
            anthropic.Anthropic(base_url=url, api_key="x") as sdk,
            sdk.messages.stream(max_tokens=99, **hello) as stream,
        ):
            reply = stream.get_final_message()
        read, written = reply.usage.cache_read_input_tokens, reply.usage.cache_creation_input_tokens
        usage = Usage(reply.usage.input_tokens + read + written, reply.usage.output_tokens, read, written)
        text = "".join(block.text for block in reply.content if block.type == "text")
        return text, [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"], usage
    with openai.OpenAI(base_url=url, api_key="x") as sdk:
        if wire == "openai":
            with sdk.responses.stream(model="judge", input="Go.") as stream:
                reply = stream.get_final_response()
            details = reply.usage.input_tokens_details
            usage = Usage(
                reply.usage.input_tokens, reply.usage.output_tokens, details.cached_tokens, details.cache_write_tokens
            )
            calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in reply.output if i.type == "function_call"]
            return reply.output_text, calls, usage
        with sdk.chat.completions.stream(stream_options={"include_usage": True}, **hello) as stream:
            reply = stream.get_final_completion()
    message, details = reply.choices[0].message, reply.usage.prompt_tokens_details
    usage = Usage(
        reply.usage.prompt_tokens, reply.usage.completion_tokens, details.cached_tokens, details.cache_write_tokens
    )
    return (
        message.content,
        [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls],
        usage,
    )


@every_wire
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_they_and_we_read_a_stream_alike(provider, wire):
    calls = [call("snap", label='é "\\ 😀')._replace(id="one"), call("snap", label="b")._replace(id="two")]
    reply = Reply("Naïve\ntext 😀.", calls, thinking="Hm.", usage=Usage(900, 40, 500, 100))
    provider.script(reply, reply, "Done.")
    theirs = read_with_sdk(wire, provider.base_url(wire))
    events = await collect(Agent(provider.model(wire), tools=[snap]).stream("Go."))
    message = of_type(events, "message")[1]
    ours = [(each.provider_id, each.name, json.loads(each.arguments)) for each in message.calls]
    assert (message.text, ours, of_type(events, "model_finished")[0].usage) == theirs
