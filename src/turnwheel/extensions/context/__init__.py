"""Keeping a session within its model's window, and opening it with earlier messages."""
