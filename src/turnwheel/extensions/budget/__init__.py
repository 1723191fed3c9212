"""Holding limits before the money is spent."""
