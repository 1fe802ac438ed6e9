import contextlib
import os
from pathlib import Path

# Before torch loads: spinning threads starve each other when tests run side by side.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OCTAVO_CACHE", str(Path(__file__).parents[1] / ".octavo_cache"))
os.environ.pop("OCTAVO_BACKEND", None)

import pytest
import torch

import octavo

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

# A machine that is only borrowed for its GPU may lack hypothesis; the tests that need none still run.
with contextlib.suppress(ImportError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--share", default="1/1", help="2/4 runs the second quarter of the selected tests")


def place_in_the_run(item):
    if item.path.name.endswith("_code.py"):
        return 0  # the longest go first, so that no worker is left alone with them at the end
    if "outcomes" in item.fixturenames:
        return 2  # each rank would compile the CPU kernels that are not yet in the cache
    return 1 if item.path.parent.name in ("kernels", "nn") else 3


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=place_in_the_run)
    index, count = map(int, config.getoption("share").split("/"))
    items[:] = items[index - 1 :: count]
    if not (torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU with FP8 tensor cores"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def each_backend(request):
    with octavo.backend(request.param):
        yield request.param


@pytest.fixture
def device(each_backend):
    return "cuda" if each_backend == "cuda" else "cpu"
