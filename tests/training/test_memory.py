import pytest
import torch

from octavo.core.errors import UsageError
from octavo.training import memory
from octavo.training.builtin import BuiltIn
from octavo.training.model import SIZES
from octavo.training.options import Options

MACHINE = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:   8000 kB\n"}
CGROUP_V2 = {
    "proc/self/cgroup": "0::/jobs/mine\n",
    "sys/fs/cgroup/jobs/mine/memory.max": "max\n",
    "sys/fs/cgroup/jobs/memory.max": "5000\n",
    "sys/fs/cgroup/jobs/memory.current": "3000\n",
    "sys/fs/cgroup/jobs/memory.stat": "anon 2000\ninactive_file 700\nactive_file 300\n",
}
# In a container, the group is named as the host sees it, but mounted at the top.
CGROUP_V1 = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n",
    "sys/fs/cgroup/memory/other/memory.limit_in_bytes": "1\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "6000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "2500\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500\n",
}


@pytest.mark.parametrize(("cgroup", "free"), [({}, 8000 * 1024), (CGROUP_V2, 3000), (CGROUP_V1, 4000)])
def test_free_memory_is_the_tightest_limit(tmp_path, cgroup, free):
    for name, text in (MACHINE | cgroup).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.free_host_bytes(tmp_path) == free


def test_the_estimate_is_near_what_a_step_holds(monkeypatch):
    source, options = BuiltIn(SIZES["tiny"]), Options(batch_size=8)
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 2**40)
    estimate = 2**40 - memory.require_memory(source, options, torch.device("cpu"))

    saved = {}

    def count(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    model = source.build()
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model(torch.zeros(options.batch_size, options.seq_len, dtype=torch.long)).log_softmax(-1)
    held = sum(storage.nbytes() for storage in saved.values()) + 3 * sum(p.nbytes for p in model.parameters())
    assert estimate == pytest.approx(held, rel=0.2)


def test_a_model_too_large_is_refused_from_its_shapes(monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 2**30)
    with pytest.raises(UsageError, match=r"needs about 12\.\d\d GiB of memory and 1\.00 GiB is free"):
        memory.require_memory(BuiltIn(SIZES["large"]), Options(batch_size=1, seq_len=8), torch.device("cpu"))


def test_a_failed_allocation_is_explained_and_other_errors_pass():
    with pytest.raises(UsageError, match="ran out of memory"), memory.explaining_exhaustion():
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="negative"), memory.explaining_exhaustion():
        torch.empty(-1)


def test_the_estimate_follows_the_weights_autocast_and_reused_casts(monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 2**40)
    source = BuiltIn(SIZES["tiny"])

    def estimate(**flags):
        return 2**40 - memory.require_memory(source, Options(accumulate=2, **flags), torch.device("cpu"))

    model = source.meta_model()
    matrices = [weight for weight in model.layers.parameters() if weight.ndim == 2]
    saved = Options.batch_size * Options.seq_len * sum(sum(weight.shape) for weight in matrices)
    assert estimate() - estimate(autocast=True) == 2 * saved
    assert estimate(autocast=True) - estimate(weights="bf16") == 4 * sum(
        p.numel() for p in model.parameters()
    )
    assert estimate(reuse_weight_casts=True) - estimate() == 2 * sum(weight.numel() for weight in matrices)
