"""The commands and their flags. The work is done elsewhere."""

from turnwheel.cli.commands import cluster, editors, granting, reading, running, serving, starting

ALL = [command for group in (starting, running, reading, granting, serving, editors, cluster) for command in group.ALL]
