import pytest

from tests.tuning.fake_timer import install


@pytest.fixture(autouse=True)
def timer(monkeypatch):
    return install(monkeypatch)
