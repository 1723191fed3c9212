"""The HTTP API. One table of operations gives both its routes and their OpenAPI description."""
