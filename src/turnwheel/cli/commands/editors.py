"""The agent for editors."""

import click

ALL: tuple[click.Command, ...] = ()
