"""The official SDKs as judges: our requests fit their types, and they and we read a stream alike."""

import collections.abc
import json
import types
import typing

import anthropic
import openai
import pytest
import typing_extensions
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from helpers import PNG, collect, every_wire, of_type
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from turnwheel import Agent, Image, Limits, Usage
from turnwheel.testing import Reply, call

TYPES = {
    "anthropic": MessageCreateParamsStreaming,
    "openai-chat": CompletionCreateParamsStreaming,
    "openai": ResponseCreateParamsStreaming,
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


async def snap(label: str) -> list:
    return [label, Image.from_bytes(PNG)]


@every_wire
async def test_our_requests_fit_the_official_types(provider, wire):
    thinking = None if wire == "openai-chat" else "Hm."  # `reasoning_content` is not OpenAI's own
    model = provider.model(
        wire, effort="high", max_output_tokens=4000, thinking="adaptive" if wire == "anthropic" else None
    )
    requests = provider.script(Reply("Looking.", [call("snap", label="a"), call("nope")], thinking), "Seen.", "Done.")
    agent = Agent(model, tools=[snap], instructions="Be brief.", limits=Limits(steps=2))
    await agent.run(["Look.", Image.from_bytes(PNG)], session_id="s")
    await agent.run("Again.", session_id="s")
    for request in requests:
        assert fits(request.body, TYPES[wire]), request.body
    history = "input" if wire == "openai" else "messages"
    for wrong in ({"seq": 1}, {history: [{"role": "user", "content": "x", "seq": 1}]}, {"stream": "yes"}):
        assert not fits(requests[-1].body | wrong, TYPES[wire])


def read_with_sdk(wire, url):
    """The text, the calls and the usage."""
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
