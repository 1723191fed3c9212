"""A project's own script in the place of the built-in choice of what to do next."""
