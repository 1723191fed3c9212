"""Confining commands: with bubblewrap, or else with Landlock."""
