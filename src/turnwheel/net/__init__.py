"""HTTP for model calls and fetched pages."""
