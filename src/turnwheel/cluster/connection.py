"""What servers and workers both need: a store that all of them reach, and a client of Temporal."""

import asyncio
from datetime import timedelta

from temporalio.client import Client
from temporalio.envconfig import ClientConfig

from turnwheel.agent import Agent
from turnwheel.core.errors import UsageError
from turnwheel.core.text import shorten
from turnwheel.stores.postgres.store import PostgresStore

MAX_QUEUE_BYTES = 180  # with the longest session id, a workflow's id still fits Temporal's 1,000
_CONNECT_SECONDS = 15


def lease_of(agent: Agent) -> timedelta:
    """A silent worker loses its session and its task after the same time."""
    if not isinstance(agent.store, PostgresStore):
        raise UsageError(
            f"Servers and workers share their sessions in PostgreSQL, but this store is {agent.store.location}. "
            "Set TURNWHEEL_STORE, or the agent's `store`, to a postgresql:// URL."
        )
    return agent.store.lease


def queue_of(agent: Agent, given: str | None) -> str:
    """Each agent has its own, so that no worker runs another agent's sessions with its permissions."""
    name = given or agent.name or "turnwheel"
    if not (name.isprintable() and name.strip() == name and 0 < len(name.encode()) <= MAX_QUEUE_BYTES):
        raise UsageError(f"{name!r} cannot name a task queue. Use 1 to {MAX_QUEUE_BYTES} bytes of printable text.")
    return name


async def connect(address: str | None) -> Client:
    """What is not given comes from Temporal's own variables and profiles, as do TLS and the API key."""
    try:
        config = ClientConfig.load_client_connect_config()
    except (RuntimeError, OSError) as error:
        raise UsageError(f"Temporal's settings cannot be read: {error}. Check the TEMPORAL_ variables.") from error
    config["target_host"] = address = address or config.get("target_host") or "127.0.0.1:7233"
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            client = await Client.connect(**config)
            await client.count_workflows("WorkflowId = 'turnwheel'")  # connecting checks neither namespace nor key
    except Exception as error:
        raise UsageError(
            f"Cannot use Temporal at {address}: {shorten(str(error), 300) or 'it does not answer'}. Check that it runs "
            "at that HOST:PORT, and TEMPORAL_NAMESPACE. `temporal server start-dev` runs one on this machine."
        ) from error
    return client
