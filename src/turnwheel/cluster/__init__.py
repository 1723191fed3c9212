"""Running turns on many machines, with Temporal."""
