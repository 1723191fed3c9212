"""The server."""

from typing import Any

import click

from turnwheel.cli.commands.options import wait, with_agent_settings


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8420, show_default=True, help="0 takes any free one.")
@click.option("--store", metavar="PATH|URL", help="A SQLite file or a postgresql:// URL, in place of the usual store.")
@click.option("--admin", "admins", multiple=True, metavar="NAME", help="Make this caller an admin. Repeatable.")
@click.option("--trust-caller", "trusted", multiple=True, metavar="NAME", help="Leave its A2A tasks unfenced.")
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="Answer to this name too. Repeatable.")
@click.option("--allow-origin", "origins", multiple=True, metavar="URL", help="Let this site's pages call. Repeatable.")
@click.option("--limit", "limits", multiple=True, metavar="NAME=N", help="A limit of the server, such as queue=4.")
@click.option("--temporal", metavar="ADDRESS", help="Hand turns to `turnwheel worker`, through Temporal.")
@click.option("--task-queue", metavar="NAME", help="With --temporal: the queue that the workers take from.")
@with_agent_settings
def serve(**given: Any) -> int:
    """Serve this folder's agent over HTTP, AG-UI and A2A, with a page at /.

    Every request needs a bearer token. TURNWHEEL_TOKEN is the admin's, and TURNWHEEL_TOKENS holds other callers' as
    NAME=TOKEN,NAME=TOKEN. If neither is set, one is made and printed.
    """
    from dataclasses import fields

    from turnwheel.cli.serve import Options, run
    from turnwheel.cli.setup import Flags

    options = Options(**{field.name: given.pop(field.name) for field in fields(Options)})
    return wait(run(options, Flags(**given)))


ALL = (serve,)
