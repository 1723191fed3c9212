"""Modes and rules: what may run, what must be asked about, and what is refused."""
