import pytest
from support.fake_device import fake_device


@pytest.fixture
def fake():
    with fake_device() as fake:
        yield fake
