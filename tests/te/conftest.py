import pytest
import torch


@pytest.fixture(autouse=True)
def built_on_the_cpu(monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
