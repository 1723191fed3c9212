"""A model behind an HTTP endpoint, of any provider."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from turnwheel.core.errors import UsageError
from turnwheel.core.model import DEFAULT_OUTPUT_CAP, Channel, ModelClient, ModelError, Price, Reply, Request, Tally
from turnwheel.core.secrets import Secrets
from turnwheel.core.text import stable_id
from turnwheel.models.catalog import Listing
from turnwheel.models.config import Model
from turnwheel.models.endpoint import Endpoint
from turnwheel.models.failures import ProviderError
from turnwheel.models.profiles import profile_of, taken_by
from turnwheel.models.providers import PROVIDERS
from turnwheel.models.providers.keys import given_headers, given_secrets
from turnwheel.models.target import Lessons, Options, Target
from turnwheel.models.wire.transcript import Transcript

_MAX_MENDS = 6
_HEADERS = {"content-type": "application/json", "accept": "text/event-stream", "accept-encoding": "identity"}


class HttpModel(ModelClient):
    def __init__(
        self, model: Model, *, direct: bool = False, fingerprint: str = "", shared: dict[object, Endpoint] | None = None
    ) -> None:
        """`shared` holds connections that other clients use too, and that their owner closes."""
        provider = self._provider = PROVIDERS[model.provider]
        self._model, self._wire, self._direct = model, provider.wire, direct
        self._url, self._auth = provider.url(model), provider.auth(model)
        self._headers = _HEADERS | {**provider.wire.headers}
        self._listing = Listing.of(model.model_id, provider.catalog, provider.address(model))
        self._endpoint: Endpoint | None = None
        self._shared = shared
        self.name, self.profile = model.name, profile_of(model)
        self.fingerprint = fingerprint or stable_id(self._url.partition("?")[0], model.model_id, length=8)
        quirks, takes = provider.quirks_for(model), taken_by(model)
        self._target = Target(model, takes, quirks, self.fingerprint, provider.wire.fetches)
        self._drops_temperature = model.temperature is not None and not takes.temperature and model.effort != "none"
        left_out = [*quirks.unsupported, *["temperature"] * self._drops_temperature]
        self._lessons = Lessons(dict.fromkeys(left_out), takes.largest_cap)
        self.retry, self.fallback, self.max_input_tokens = model.retry, model.fallback, model.max_input_tokens
        self.window_setting, self.output_mode = provider.window_setting, model.output_mode
        self._noted: dict[str, str] | None = None
        self._noted_in: Secrets | None = None
        self.most_uses, self.fetches = self._target.most_uses, provider.wire.fetches
        self.forces_calls = takes.forced_calls and not (takes.cache_markers and model.thinking)  # not as Claude thinks
        quarter = model.context_window and min(DEFAULT_OUTPUT_CAP, model.context_window // 4 + 1)
        self.max_output_tokens = model.max_output_tokens or quarter or quirks.default_cap

    def price(self, input_tokens: int) -> Price | None:
        price = self._model.price or (self._listing.price(input_tokens) if self._listing else None)
        if price and (self.most_uses or "tools" in self._model.extra_body):
            tools = self._target.quirks.tools.items()
            return replace(price, **{str(name): tool.fee for name, tool in tools if getattr(price, name) is None})
        return price

    @property
    def price_at_hand(self) -> bool:
        return self._model.price is not None or not self._listing or self._listing.at_hand

    @property
    def window_at_hand(self) -> bool:
        return self._model.context_window is not None or not self._listing or self._listing.at_hand

    def context_window(self) -> int | None:
        return self._model.context_window or (self._listing.context_window() if self._listing else None)

    def keys(self) -> Iterable[str | None]:
        return [*self._auth.secrets(), *given_secrets(self._model)]

    def check(self) -> None:
        try:
            self._provider.check(self._model)
            self._auth.check()
            given_headers(self._model)
        except ModelError as error:
            raise UsageError(str(error)) from error

    async def aclose(self) -> None:
        if self._endpoint and self._shared is None:
            await self._endpoint.close()

    async def complete(self, request: Request, channel: Channel) -> Reply:
        transcript: Transcript = request.history.encodings.get(self) or self._begin(request, channel)
        await transcript.catch_up(request.history, channel)
        cap, largest = request.max_output_tokens or self._target.quirks.default_cap, self._lessons.largest_cap
        options = Options(min(cap, largest) if cap and largest else cap, self._lessons)
        changes: list[str] = []
        while True:
            try:
                reply = await self._send(transcript.body(request, options), transcript, request, channel)
            except ProviderError as error:
                from turnwheel.models.request_repair import mended

                may_mend = len(changes) < _MAX_MENDS and not request.tally.streamed_chars
                if not (may_mend and (mend := mended(transcript, error, options))):
                    self._explain(error, request)
                    raise
                options = mend.options
                changes.append(mend.change)
            else:
                if changes:
                    self._learn(options.lessons, changes, request.tally)
                return reply

    def _begin(self, request: Request, channel: Channel) -> Transcript:
        if request.tally.lessons:  # from another process
            self._take_up(msgspec.convert(request.tally.lessons, Lessons))
        if self._drops_temperature:
            request.tally.notices[f"{self.name} takes no `temperature`, so it is left out."] = "request_mended"
        transcript = self._wire.transcript(self._target, stable_id(channel.session_id, length=32))
        transcript.tools = request.tools
        request.history.encodings[self] = transcript
        return transcript

    def _learn(self, lessons: Lessons, changes: list[str], tally: Tally) -> None:
        """Only from mends that worked, since a refusal may name what is not at fault."""
        if lessons != self._lessons:
            self._take_up(lessons)
        if (learned := msgspec.to_builtins(self._lessons)) != tally.lessons:
            tally.lessons = learned
        for change in filter(None, changes):
            tally.notices[f"{self.name} refused a request, so it {change}."] = "request_mended"

    def _take_up(self, lessons: Lessons) -> None:
        known = self._lessons
        largest = min(filter(None, (known.largest_cap, lessons.largest_cap)), default=None)
        self._lessons = Lessons(known.instead | lessons.instead, largest)

    def _explain(self, error: ProviderError, request: Request) -> None:
        if error.code == "auth":
            error.add(f"The key is read from {self._auth.source}.")
        elif error.blames_a_document and request.history.sends("documents"):
            error.code = "document_rejected"

    async def _send(self, body: bytes, transcript: Transcript, request: Request, channel: Channel) -> Reply:
        """Once; or twice, if its credentials are refused and there are newer ones."""
        endpoint, tally, refused = self._endpoint or await self._open(), request.tally, None
        signed = await self._auth.headers(endpoint.url, body)
        while True:
            if signed != self._noted or channel.secrets is not self._noted_in:  # reading a key again costs 2% of a step
                self._note_secrets(signed, channel.secrets)
            if tally.on_send:
                await tally.on_send(body)
            headers = self._headers | signed
            if name := self._target.quirks.cache_key_header:
                headers[name] = transcript.cache_key
            if self._model.headers:
                headers |= given_headers(self._model)
            reader = self._wire.reader(self._target, channel, tally)
            try:
                await endpoint.stream(headers, body, reader, channel.secrets)
                return reader.result()
            except ProviderError as error:
                if refused is not None or error.code != "auth" or tally.streamed_chars:
                    raise
                if not self._auth.may_renew(error.status):
                    raise
                refused, signed = signed, await self._auth.headers(endpoint.url, body)
                if signed == refused:
                    raise

    def _note_secrets(self, signed: dict[str, str], secrets: Secrets) -> None:
        self._noted, self._noted_in = dict(signed), secrets
        for secret in self._auth.secrets():
            secrets.add(secret)

    async def _open(self) -> Endpoint:
        self._provider.check(self._model)
        url = await self._auth.completed(self._url)
        endpoint = self._endpoint or Endpoint(url, self._wire.frames, self._model.timeout, direct=self._direct)
        key = (url, self._model.timeout)
        self._endpoint = endpoint if self._shared is None else self._shared.setdefault(key, endpoint)
        return self._endpoint
