"""Tools: how a function becomes one, and those that are built in."""
