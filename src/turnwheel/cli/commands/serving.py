"""The server."""

import click

ALL: tuple[click.Command, ...] = ()
