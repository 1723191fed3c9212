"""The worker."""

import click

ALL: tuple[click.Command, ...] = ()
