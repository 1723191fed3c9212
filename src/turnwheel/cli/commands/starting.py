"""Commands for a first visit."""

import click


@click.command()
def demo() -> int:
    """Kill an agent in the middle of a tool, and watch it recover. Needs no key and no download."""
    from turnwheel.cli.demo import show_recovery

    return show_recovery()


ALL = (demo,)
