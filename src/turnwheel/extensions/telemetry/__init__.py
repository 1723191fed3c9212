"""Watching turns without changing them: the exact bodies of requests, and OpenTelemetry."""
