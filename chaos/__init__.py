"""Trying to break Turnwheel from outside. `python -m chaos --help` lists the ways."""
