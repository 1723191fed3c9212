"""A model behind an HTTP endpoint, in any of the three wire formats."""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit, urlunsplit

from turnwheel.core.errors import UsageError
from turnwheel.core.model import DEFAULT_OUTPUT_CAP, Channel, ModelClient, ModelError, Price, Reply, Request
from turnwheel.core.text import stable_id
from turnwheel.models.catalog import Listing
from turnwheel.models.chat import ChatReader, ChatTranscript
from turnwheel.models.config import Model
from turnwheel.models.endpoint import Endpoint
from turnwheel.models.failures import ProviderError
from turnwheel.models.keys import Credentials
from turnwheel.models.messages import MessagesReader, MessagesTranscript
from turnwheel.models.presets import PRESETS
from turnwheel.models.responses import ResponsesReader, ResponsesTranscript
from turnwheel.models.wire import Options, Reader, Target, Transcript

_FORMATS: dict[str, tuple[type[Transcript], type[Reader]]] = {
    "chat": (ChatTranscript, ChatReader),
    "messages": (MessagesTranscript, MessagesReader),
    "responses": (ResponsesTranscript, ResponsesReader),
}
_OPTIONAL_FIELDS = {
    "prompt_cache_key": "prompt_cache_key",
    "stream_options": "stream_options|include_usage",
    "include": "encrypted content is not supported",
    "cache_control": "cache_control.*not (permitted|supported)",
}
_LARGEST_CAP = re.compile(
    r"max_\w*tokens.*?(?:> |at most |less than or equal to `?|range of max_tokens is \[1, |maximum value.*? is `?)(\d+)"
)
_CAP_AND_INPUT = re.compile(r"exceed context limit: (\d+) \+ \d+ > (\d+)")
_MAX_ADJUSTMENTS = 4
_HEADERS = {"content-type": "application/json", "accept": "text/event-stream", "accept-encoding": "identity"}


class HttpModel(ModelClient):
    def __init__(self, model: Model, *, direct: bool = False, fingerprint: str = "") -> None:
        preset = PRESETS[model.provider]
        self._model = model
        self._transcript, self._reader = _FORMATS[preset.wire]
        self._url = _joined(model.endpoint, self._transcript.path)
        self._credentials = Credentials(model, preset)
        self._listing = Listing(model.model_id, preset.catalog, model.endpoint)
        self._endpoint = Endpoint(self._url, model.timeout, direct=direct)
        self.name = model.name
        self.fingerprint = fingerprint or stable_id(self._url.partition("?")[0], model.model_id, length=8)
        self._target = Target(model, preset, self.fingerprint, preset.cap_field, set(preset.unsupported))
        self.retry, self.fallback, self.max_input_tokens = model.retry, model.fallback, model.max_input_tokens
        self.window_setting = preset.window_setting
        self.max_output_tokens = model.max_output_tokens
        if model.max_output_tokens is None and (model.context_window or preset.wire == "messages"):
            self.max_output_tokens = min(DEFAULT_OUTPUT_CAP, (model.context_window or 10**9) // 4 + 1)

    def price(self, input_tokens: int) -> Price | None:
        return self._model.price or self._listing.price(input_tokens)

    @property
    def price_at_hand(self) -> bool:
        return self._model.price is not None or self._listing.at_hand

    def context_window(self) -> int | None:
        return self._model.context_window or self._listing.context_window()

    def keys(self) -> Iterable[str | None]:
        return self._credentials.secrets()

    def check(self) -> None:
        try:
            self._credentials.stored_key()
            self._credentials.headers()
        except ModelError as error:
            raise UsageError(str(error)) from error

    async def aclose(self) -> None:
        await self._endpoint.close()

    async def complete(self, request: Request, channel: Channel) -> Reply:
        encodings = request.history.encodings
        transcript: Transcript = encodings.get(self) or encodings.setdefault(
            self, self._transcript(self._target, stable_id(channel.session_id, length=32))
        )
        await transcript.catch_up(request.history, channel)
        options = Options(request.max_output_tokens)
        key, may_rotate, adjustments = await self._credentials.key(), True, 0
        while True:
            try:
                return await self._send(transcript.body(request, self._capped(options)), key, request, channel)
            except ProviderError as error:
                if request.tally.streamed_chars:
                    raise
                if error.status == 401 and may_rotate and (rotated := await self._credentials.key()) != key:
                    key, may_rotate = rotated, False
                elif adjustments < _MAX_ADJUSTMENTS and (adjusted := self._adjust(error, options)):
                    options, adjustments = adjusted, adjustments + 1
                else:
                    if error.code == "auth":
                        error.add(f"The key is read from {self._credentials.source}.")
                    raise

    async def _send(self, body: bytes, key: str | None, request: Request, channel: Channel) -> Reply:
        channel.secrets.add(key)
        extra = self._credentials.headers()
        own_key = None if {"authorization", "api-key", "x-api-key"} & extra.keys() and not self._key_is_named else key
        headers = _HEADERS | self._transcript.auth_headers(own_key)
        reader = self._reader(channel, request.tally)
        await self._endpoint.stream(headers | extra, body, reader, channel.secrets)
        return reader.result()

    @property
    def _key_is_named(self) -> bool:
        """If not, a gateway with a credential of its own is not also handed the provider's key."""
        return bool(self._model.api_key or self._model.api_key_env or self._model.api_key_file)

    def _capped(self, options: Options) -> Options:
        largest = self._target.largest_cap
        return options._replace(cap=largest) if largest and options.cap and options.cap > largest else options

    def _adjust(self, error: ProviderError, options: Options) -> Options | None:
        """Learn from a rejection that says how to mend the request. It cost nothing, so this is not a retry."""
        target, evidence = self._target, error.evidence
        cap = self._capped(options).cap or (DEFAULT_OUTPUT_CAP if target.preset.wire == "messages" else None)
        if error.code == "response_forgotten":
            return options._replace(resend_all=True) if target.model.continuation and not options.resend_all else None
        if cap and (sizes := _CAP_AND_INPUT.search(evidence)):
            room = int(sizes[2]) - int(sizes[1])
            return options._replace(cap=room) if 1024 <= room < cap else None
        if error.code != "bad_request":
            return None
        if cap and (largest := _LARGEST_CAP.search(evidence)) and 0 < int(largest[1]) < cap:
            target.largest_cap = int(largest[1])
            return options._replace(cap=cap)
        if cap and target.cap_field == "max_tokens" and "max_completion_tokens" in evidence:
            target.cap_field = "max_completion_tokens"
            return options
        named = {name for name, sign in _OPTIONAL_FIELDS.items() if re.search(sign, evidence, re.IGNORECASE)}
        if named - target.unsupported:
            target.unsupported |= named
            return options
        return None


def _joined(base_url: str, path: str) -> str:
    """Add the path, keeping any query such as Azure's `api-version`."""
    parts = urlsplit(base_url)
    base = parts.path.rstrip("/").removesuffix(path)
    return urlunsplit(parts._replace(path=(base.removesuffix("/v1") if path.startswith("/v1/") else base) + path))
