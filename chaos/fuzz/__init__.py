"""Fuzzing the parsers that we wrote. The tests run the same targets on seeded random bytes."""
