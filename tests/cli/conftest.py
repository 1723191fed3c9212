from commands import inline  # noqa: F401 - a fixture
