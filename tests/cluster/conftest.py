import uuid

import pytest
from backends import postgres, temporal  # noqa: F401


@pytest.fixture
def url(postgres):  # noqa: F811
    return postgres.emptied()


@pytest.fixture
def queue():
    return f"queue-{uuid.uuid4()}"
