"""Ask about a log that is far larger than any model's window: python examples/code_mode.py [PROVIDER:MODEL]"""

import sys

from turnwheel import Agent, Limits


def owner_of(service: str) -> str:
    """The team that runs a service."""
    return {"billing": "Payments", "search": "Discovery"}.get(service, "Platform")


def line(number: int) -> str:
    service = ("billing", "search", "login")[number % 3]
    failed = number % (99 if service == "billing" else 9973) == 0
    return f"{number} {service} {'ERROR upstream timed out' if failed else 'INFO request served'}"


model = sys.argv[1] if len(sys.argv) > 1 else "anthropic:claude-sonnet-5-5"
agent = Agent(model, tools=[owner_of], code="tool", limits=Limits(steps=10))
log = "\n".join(map(line, range(300_000)))
result = agent.run_sync("Which team's service has the most errors in `log`?", variables={"log": log})
result.raise_for_outcome()
print(result.text)
print(f"{len(log):,} characters searched for {result.usage.total_tokens:,} tokens")
