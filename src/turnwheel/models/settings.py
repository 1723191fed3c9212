"""What a user says of a model, which is all that a provider or a wire needs. `config.Model` adds the checks."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from turnwheel.core.model import OutputMode, Price, RetryPolicy
from turnwheel.core.settings import HARMLESS, HARMLESS_IF_EMPTY, HARMLESS_IF_NO_HIGHER, Key, Settings

if TYPE_CHECKING:
    KeySource = str | Callable[[], str | Awaitable[str]] | None
else:
    KeySource = Any  # msgspec has no type for a callable

ProfileName = Literal["gpt", "claude", "gemini", "open", "generic"]
ENDPOINT_KEYS = ("base_url", "api_key", "api_key_env", "api_key_file", "headers", "env")


def _is_hosted(models: str | Sequence[str], *_: object) -> bool:
    """Otherwise a model's name gives a file for native code to read, or a program."""
    return not any(name.startswith(("local:", "acp:")) for name in ([models] if isinstance(models, str) else models))


def _moves_no_limit(price: object, granted: object, weaker: Mapping[str, Any]) -> bool:
    return not any(key.endswith("usd") for key in weaker.get("limits", {}))


HARMLESS_IF_HOSTED = Key(harmless=_is_hosted)


class ModelSettings(Settings, frozen=True):
    name: Annotated[str, HARMLESS_IF_HOSTED]
    """`provider:model`, split at the first colon."""
    base_url: Annotated[str | None, HARMLESS_IF_EMPTY] = None
    """Another address for the provider. Anthropic's leaves out `/v1`, and OpenAI's includes it."""
    api_key: Annotated[KeySource, Key(in_manifest=False)] = None
    """A key, or a function that is called for one at each request."""
    api_key_env: Annotated[str | None, HARMLESS_IF_EMPTY] = None
    """The environment variable that holds the key, if not the provider's usual one."""
    api_key_file: Annotated[str | None, HARMLESS_IF_EMPTY] = None
    """A file that holds the key. It is read for each request."""
    headers: Annotated[dict[str, str], HARMLESS_IF_EMPTY] = {}
    """More headers. `${NAME}` in a value stands for that environment variable."""
    effort: Annotated[str | None, HARMLESS] = None
    """How hard it reasons, in the provider's own words, such as `low` or `high`."""
    thinking: Annotated[Literal["adaptive"] | int | None, HARMLESS] = None
    """For Claude and Gemini: `adaptive`, or a budget in tokens. One that thinks unasked is asked to show it."""
    temperature: Annotated[float | None, HARMLESS] = None
    """How much its replies vary. It is sent only if set."""
    max_output_tokens: Annotated[int | None, HARMLESS] = None
    """The cap on one reply. Where one is needed and none is set, it is 32,000, or a quarter of `context_window`."""
    max_input_tokens: Annotated[int | None, HARMLESS] = None
    """The most to send in one request, if less than the window leaves."""
    context_window: Annotated[int | None, HARMLESS] = None
    """In tokens, if the price list does not have it."""
    price: Annotated[Price | None, Key(harmless=_moves_no_limit)] = None
    """What it costs, in place of the price list's figures."""
    fallback: Annotated[Sequence[str], HARMLESS_IF_HOSTED] = ()
    """Alternates or `provider:model`s that take over in order when the retries run out."""
    retry: RetryPolicy = RetryPolicy()
    """How a failed request is tried again."""
    timeout: Annotated[float, HARMLESS] = 300.0
    """Seconds of silence after which a stream counts as stalled."""
    continuation: Annotated[bool, HARMLESS] = False
    """Responses only: let the server keep the history, and send only what is new. All is sent again after a switch or a
    rewrite, or if the server has forgotten."""
    extra_body: Annotated[dict[str, Any], HARMLESS_IF_EMPTY] = {}
    """More fields for each request. Its `tools` join the agent's."""
    small: Annotated[bool | None, HARMLESS_IF_EMPTY] = None
    """A short prompt with the names of the folder's files and no `AGENTS.md`, four tools, and less tool output, with no
    fence. The default for `local`."""
    env: Annotated[dict[str, str], HARMLESS_IF_EMPTY] = {}
    """`acp:` only: variables for the harness, which inherits almost none. `${NAME}` stands for one of ours."""
    profile: Annotated[ProfileName | None, HARMLESS] = None
    """The model's family, if its name does not tell."""
    provider_tools: Annotated[Sequence[str | dict[str, Any]], HARMLESS_IF_EMPTY] = ()
    """Tools that the provider runs: `web_search`, `code_execution`, or a table in its own shape. They pass no gate."""
    output_mode: Annotated[OutputMode, HARMLESS] = "auto"
    """How a structured answer is asked for."""
    max_concurrent: Annotated[int | None, HARMLESS_IF_NO_HIGHER] = None
    """Requests at once, over all the sessions that use this model in a process."""
    requests_per_minute: Annotated[float | None, HARMLESS_IF_NO_HIGHER] = None
    """Requests in a minute, over all the sessions that use this model in a process."""

    @property
    def provider(self) -> str:
        return self.name.partition(":")[0]

    @property
    def model_id(self) -> str:
        return self.name.partition(":")[2].strip()

    def __repr__(self) -> str:
        return f"Model({self.name!r})"  # the rest may hold a key
