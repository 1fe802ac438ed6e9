import pytest


@pytest.fixture
def brief(monkeypatch):
    """One call a sample, and no peers, which are slow to import."""
    monkeypatch.setattr("octavo.kernels.runtime.timer._SAMPLE_SECONDS", 0)
    monkeypatch.setattr("octavo.bench.peers.find_spec", lambda name: None)
