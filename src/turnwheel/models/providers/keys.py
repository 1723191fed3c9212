"""Finding a model's credentials. They are read again for each request, so that they can rotate."""

import os
from collections.abc import Callable

from turnwheel.core.errors import UsageError, describe
from turnwheel.core.files import read_settings_file
from turnwheel.core.model import ModelError
from turnwheel.core.threads import call_with
from turnwheel.models.placeholders import expanded, is_secret_name, secrets_in, values_in
from turnwheel.models.providers.auth import Auth
from turnwheel.models.settings import ModelSettings

_KEY_HEADERS = frozenset({"authorization", "api-key", "x-api-key", "x-goog-api-key"})
_replacements: dict[str, str] = {}


def replace_key(old: str, new: str) -> None:
    """From now on this process sends `new` for `old`. A source that is changed to a third key is believed again."""
    for stored in [stored for stored, sent in _replacements.items() if sent == old] or [old]:
        _replacements[stored] = new


def has_key(model: ModelSettings, variables: tuple[str, ...]) -> bool:
    """Whether there is any, in which case nobody need sign in."""
    in_headers = not _KEY_HEADERS.isdisjoint(map(str.lower, model.headers))
    in_variables = any(os.environ.get(name, "").strip() for name in variables)
    return bool(model.api_key or model.api_key_env or model.api_key_file) or in_headers or in_variables


def missing_key(message: str) -> ModelError:
    return ModelError("missing_key", message, billed=False)


class Key(Auth):
    def __init__(self, model: ModelSettings, variables: tuple[str, ...], header: str, *, is_hosted: bool) -> None:
        self._model = model
        self._variables = (model.api_key_env,) if model.api_key_env else variables
        self._header = header
        self._required = bool(model.api_key_env) or (is_hosted and not any(map(is_secret_name, model.headers)))
        is_named = model.api_key or model.api_key_env or model.api_key_file
        # A gateway with a credential of its own is not also handed the provider's key.
        self._is_sent = bool(is_named) or _KEY_HEADERS.isdisjoint(map(str.lower, model.headers))
        self._latest: str | None = None
        self.source = (
            "`api_key`" if model.api_key else model.api_key_file or next(iter(self._variables), "`api_key_env`")
        )

    async def headers(self, url: str, body: bytes) -> dict[str, str]:
        source = self._model.api_key
        key = self._latest = await self._key_from(source) if callable(source) else self._stored_key()
        if not (key and self._is_sent):
            return {}
        return {self._header: f"Bearer {key}" if self._header == "authorization" else key}

    def secrets(self) -> tuple[str | None, ...]:
        try:
            return self._stored_key(), self._latest
        except ModelError:
            return None, self._latest

    def check(self) -> None:
        self._stored_key()

    async def _key_from(self, source: Callable[[], object]) -> str:
        try:
            return self._checked(await call_with(source))
        except ModelError:
            raise
        except Exception as error:
            raise missing_key(f"The `api_key` function of {self._model.name} failed: {describe(error)}") from error

    def _stored_key(self) -> str | None:
        """The key, unless it comes from a function."""
        model = self._model
        if model.api_key:
            return None if callable(model.api_key) else self._checked(model.api_key)
        if model.api_key_file:
            try:
                return self._checked(read_settings_file(os.path.expanduser(model.api_key_file)))
            except ValueError as error:
                raise missing_key(f"The key file cannot be used. {error}") from error
        for name in self._variables:
            if key := os.environ.get(name, "").strip():
                return self._checked(key)
        return self._checked(None) if self._required else None

    def _checked(self, key: object) -> str:
        if not (isinstance(key, str) and (key := key.strip())):
            raise missing_key(f"There is no key for {self._model.name}. Set {self.source}, or choose another model.")
        if not (key.isascii() and key.isprintable()):
            raise missing_key(f"The key in {self.source} holds a line break or another odd character. Copy it again.")
        return _replacements.get(key, key)


def given_headers(model: ModelSettings) -> dict[str, str]:
    return {name.lower(): _expand(name, value) for name, value in model.headers.items()}


def given_secrets(model: ModelSettings) -> list[str]:
    headers, url = model.headers, model.base_url or ""
    if not (headers or "?" in url):
        return []
    return [*secrets_in(url, headers.items()), *values_in(" ".join(headers.values()))]  # which may have any name


def _expand(header: str, value: str) -> str:
    try:
        value = expanded(value).strip()
    except UsageError as error:
        raise missing_key(f"The header {header} is incomplete: {error}. Set that.") from error
    if not value.isprintable():
        raise missing_key(f"The value of the header {header} holds a line break or a control character. Remove it.")
    return value
