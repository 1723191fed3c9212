"""The top of the command line: what `turnwheel --help` says, and which command is meant when none is named."""

from typing import Any

import click

EXAMPLES = """
Examples:
  turnwheel                                  chat in this folder
  turnwheel -c                               go on with its latest session
  turnwheel -p "What does this do?"          one turn, unattended
  turnwheel run "Fix the test." --mode full --max-budget-usd 2
  git diff | turnwheel run - --output-format json
  turnwheel --model local                    with no key

`turnwheel COMMAND --help` lists the flags. --debug shows tracebacks.
"""

SECTIONS = {
    "Start": {
        "chat": "Work with the agent in this folder. The default.",
        "run": "Run one turn, unattended.",
        "init": "Write a commented turnwheel.toml.",
        "demo": "Watch an agent recover from kill -9. Needs no key.",
        "completion": "Print the completion script for a shell.",
    },
    "Act on a session": {
        "resume": "Finish an interrupted, failed or answered turn.",
        "answer": "Answer a turn's approval or question.",
        "steer": "Send a message into a running turn.",
        "cancel": "Cancel a turn, wherever it runs.",
        "switch": "Change a session's model or output cap.",
        "compact": "Replace older history with a summary.",
        "lease": "Let a session use tools unasked for a while.",
        "forget-harness": "Give an acp: model a fresh session of its own.",
        "rewind": "Take the conversation and the files back.",
    },
    "Read and keep sessions": {
        "sessions": "List or search the sessions.",
        "show": "Print a session's timeline.",
        "doctor": "Check the set-up, or diagnose a session.",
        "replay": "Run a session again offline, and compare.",
        "export": "Write a session as JSON Lines, HTML or Markdown.",
        "import": "Add an exported session.",
        "delete": "Delete a session.",
        "prune": "Delete old sessions.",
    },
    "This folder": {
        "trust": "Accept its own settings.",
        "approvals": "List or forget what was allowed for always.",
        "memory": "List or forget its notes.",
        "orchestrator": "List, add or restore its orchestrator scripts.",
    },
    "Serve": {
        "serve": "Serve the agent over HTTP and A2A.",
        "acp": "Serve the agent to an editor, on stdio.",
        "worker": "Run turns for a Temporal cluster.",
    },
}


def options_in(arguments: list[str]) -> list[str]:
    return arguments[: arguments.index("--")] if "--" in arguments else arguments


def _with_command(arguments: list[str]) -> list[str]:
    """Flags or a sentence alone are for the chat, or with -p for `run`. One word may be a mistyped command."""
    first = arguments[0] if arguments else "-"
    if first == "help":
        return [*arguments[1:], "--help"]
    if first in ("-h", "--help", "--version") or not (first.startswith("-") or len(first.split()) > 1):
        return arguments
    is_unattended = any(each.partition("=")[0] in ("-p", "--prompt") for each in options_in(arguments))
    return ["run" if is_unattended else "chat", *arguments]


class Overview(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_completing_a_command = ctx.resilient_parsing and not args
        return super().parse_args(ctx, args if is_completing_a_command else _with_command(args))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        chat = self.commands["chat"]
        flags = chat.shell_complete(click.Context(chat, help_option_names=[]), incomplete)
        return [*super().shell_complete(ctx, incomplete), *flags]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        listed = {name for section in SECTIONS.values() for name in section}
        others = {name: each.get_short_help_str(500) for name, each in self.commands.items() if name not in listed}
        width = max(map(len, self.commands))
        for title, section in (*SECTIONS.items(), ("More", others)):
            shown = (name for name in section if name in self.commands and not self.commands[name].hidden)
            if rows := [(name.ljust(width), section[name]) for name in shown]:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(EXAMPLES)
