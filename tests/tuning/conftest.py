import pytest

from tests.tuning.stopwatch import install


@pytest.fixture(autouse=True)
def stopwatch(monkeypatch):
    return install(monkeypatch)
