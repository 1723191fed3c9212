"""Ownership. A lease says when another process may take a session; only the token says who may write."""

import threading
import time

from turnwheel.stores.postgres.server import Server

# Only the server's clock counts. Nobody could renew while it was down, so leases begin again when it starts.
HELD = "(token IS NOT NULL AND greatest(renewed_at, pg_postmaster_start_time()) + lease > now())"
_RENEW = """
    UPDATE sessions SET renewed_at = now()
    WHERE id = ANY(%(ids)s::text[]) AND token = ANY(%(tokens)s::bigint[])
"""
_RENEWALS_A_LEASE = 4
_RETRY_SECONDS = 0.25


class Leases:
    """Renews this process's leases from a thread, so that a busy event loop loses none and a frozen process all."""

    def __init__(self, server: Server, seconds: float) -> None:
        self._server = server
        self._pause = seconds / _RENEWALS_A_LEASE
        self._held: dict[int, str] = {}
        self._lock = threading.Lock()
        self._keeper: threading.Thread | None = None

    def keep(self, session_id: str, token: int) -> None:
        with self._lock:
            self._held[token] = session_id
            if not (self._keeper and self._keeper.is_alive()):
                self._keeper = threading.Thread(target=self._keep, name="turnwheel leases", daemon=True)
                self._keeper.start()

    def has(self, session_id: str) -> bool:
        with self._lock:
            return session_id in self._held.values()

    def drop(self, token: int) -> bool:
        with self._lock:
            return self._held.pop(token, None) is not None

    def _keep(self) -> None:
        renewed = True
        while True:
            time.sleep(self._pause if renewed else min(self._pause, _RETRY_SECONDS))
            with self._lock:
                tokens, ids = list(self._held), list(self._held.values())
                if not tokens:
                    self._keeper = None
                    return
            renewed = self._server.attempt(_RENEW, ids=ids, tokens=tokens)
