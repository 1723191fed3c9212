"""Readings of a log."""
