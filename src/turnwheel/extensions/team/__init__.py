"""Handing work to children."""
