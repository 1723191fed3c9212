"""The one way that tools reach files and processes."""
