"""A2A 1.0 over JSON-RPC. A context is a session, and a task is a reading of one turn's entries."""
