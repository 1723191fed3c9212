"""Signing in to a server. Only `turnwheel mcp login` opens a browser; a run uses and refreshes what that stored."""

import contextlib
import os
import time
import uuid
from collections.abc import Sequence

from mcp.client import oauth as sdk

from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_settings_file
from turnwheel.core.secrets import Secrets
from turnwheel.extensions.mcp import McpServer, OAuth, token_folder
from turnwheel.models.placeholders import expanded

_USER = "local"
_CHALLENGE_SECONDS = 7 * 24 * 3600
_ASSERTION_SECONDS = 300


class _Store(sdk.FileOAuthStore):
    """Every token that passes is redacted from then on. A server that needs none leaves no file."""

    def __init__(self, secrets: Secrets) -> None:
        super().__init__(token_folder(), encryption_key=None)
        self._secrets, self._folder = secrets, token_folder()

    async def get(self, key: sdk.StoreKey) -> str | None:
        return self._seen(key, await super().get(key)) if os.path.isdir(self._folder) else None

    async def compare_and_set(
        self, key: sdk.StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return await super().compare_and_set(key, expected, self._seen(key, value), ttl)

    def _seen(self, key: sdk.StoreKey, value: str | None) -> str | None:
        if value and key.kind in ("tokens", "grant_tokens"):
            with contextlib.suppress(ValueError):  # which the SDK reports
                if tokens := sdk.StoredTokens.model_validate_json(value).tokens:
                    self._secrets.add(tokens.access_token)
                    self._secrets.add(tokens.refresh_token)
        return value


class _Steps(sdk.OAuthSteps):
    def __init__(self, client_id: str | None) -> None:
        self._client_id = client_id

    async def get_client(
        self, ctx: sdk.StepContext, discovery: sdk.Discovery, scopes: Sequence[str], /
    ) -> sdk.RegisteredClient:
        """An id with no secret may go to whichever issuer the server names."""
        if self._client_id and not ctx.settings.client:
            return sdk.RegisteredClient(issuer=discovery.authorization_server.issuer, client_id=self._client_id)
        return await super().get_client(ctx, discovery, scopes)


class Login:
    """The user's standing with one server. Raises UsageError for settings that cannot be used."""

    def __init__(self, server: McpServer, secrets: Secrets) -> None:
        url, given = expanded(server.url or ""), server.oauth or OAuth()
        self._store = _Store(secrets)
        self._challenge_key = sdk.StoreKey(kind="challenge", context=sdk.AuthContext(server_url=url, user_id=_USER))
        try:
            self.auth = sdk.OAuthApp(
                "Turnwheel",
                store=self._store,
                client_metadata_url=given.client_metadata_url,
                server_settings={url: _settings(given, secrets)},
                steps=_Steps(given.client_id and expanded(given.client_id)),
            ).auth(url, user_id=_USER)
        except (ValueError, sdk.OAuthError) as error:
            raise UsageError(f"its OAuth settings cannot be used: {error}") from error

    async def remember(self, challenge: sdk.Challenge | None) -> None:
        """What the server demanded, such as more scopes, for the next login to ask for."""
        with contextlib.suppress(Exception):  # such as in a home that cannot be written
            before = await self._store.get(self._challenge_key)
            if (value := challenge.model_dump_json() if challenge else None) != before:
                await self._store.compare_and_set(self._challenge_key, before, value, _CHALLENGE_SECONDS)

    async def in_browser(self) -> None:
        stored = await self._store.get(self._challenge_key)
        await sdk.authorize_in_browser(self.auth, sdk.Challenge.model_validate_json(stored) if stored else None)
        await self.remember(None)


def _settings(given: OAuth, secrets: Secrets) -> sdk.ServerSettings:
    async def assertion(_: sdk.GrantContext) -> str:
        secrets.add(token := _read(given.assertion_file or "").strip())  # each time, since the platform replaces it
        return token

    client = None
    if given.issuer and given.client_id:
        client = sdk.RegisteredClient(
            issuer=expanded(given.issuer),
            client_id=expanded(given.client_id),
            client_secret=given.client_secret and expanded(given.client_secret),
            assertion_provider=_signer(given) if given.private_key_file else None,
        )
    grant = {"browser": None, "client_credentials": sdk.client_credentials, "jwt_bearer": sdk.jwt_bearer(assertion)}
    return sdk.ServerSettings(
        client=client,
        issuer=given.issuer and expanded(given.issuer),
        grant=grant[given.grant],
        scopes=given.scopes if given.grant == "browser" else given.scopes or [],
        # The address that other agents have their users register.
        redirect_uri=f"http://localhost:{given.callback_port}/callback" if given.callback_port else None,
        allow_fixed_redirect_uri=bool(given.callback_port),
    )


def _signer(given: OAuth) -> sdk.AssertionProvider:
    import jwt

    key, client_id = _read(given.private_key_file or ""), expanded(given.client_id or "")

    async def sign(audience: str) -> str:
        now = int(time.time())
        claims = {"iss": client_id, "sub": client_id, "aud": audience, "iat": now, "exp": now + _ASSERTION_SECONDS}
        return jwt.encode(claims | {"jti": uuid.uuid4().hex}, key, given.algorithm)

    return sign


def _read(file: str) -> str:
    return read_settings_file(os.path.expanduser(file))
