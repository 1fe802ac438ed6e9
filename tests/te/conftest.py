import pytest
import torch


@pytest.fixture(autouse=True)
def built_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
