import pytest

from tests.zoo.compare import time_every_batch


@pytest.fixture(autouse=True)
def looking_closely(monkeypatch):
    time_every_batch(monkeypatch)
