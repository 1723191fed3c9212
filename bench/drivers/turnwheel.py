"""Turnwheel with its defaults. Durable: its SQLite store."""

import asyncio

from turnwheel import Agent, Limits, Model

from .common import MAX_STEPS, Job, Turn, main


async def build(job: Job) -> Turn:
    model = Model(f"openai-chat:{job.model}", base_url=job.base_url)
    store = job.durable and job.durable / "turnwheel.db"
    agent = Agent(model, tools=[job.echo], store=store, limits=Limits(steps=MAX_STEPS))
    await job.cleanup.enter_async_context(agent)

    async def turn(session_id: str, prompt: str | None) -> str:
        session = await agent.session(session_id)
        running = await (session.send(prompt) if prompt else session.resume())
        try:
            async for event in running:
                if event.type == "text_delta":
                    job.deltas += 1
        except asyncio.CancelledError:  # a watcher that leaves cancels nothing by itself
            await session.cancel()
            raise
        result = await running
        result.raise_for_outcome()
        return result.text

    return turn


if __name__ == "__main__":
    main(build)
