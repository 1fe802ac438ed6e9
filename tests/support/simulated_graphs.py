"""CUDA graphs on the CPU, under PyTorch's real `make_graphed_callables` and so under all its checks.

A capture records each op with the tensors that it got, and refuses to read a value on the host. A replay runs
those ops on that same memory, and none of the Python around them.
"""

import contextlib
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

import octavo
from octavo.ops.fp8_weight import Fp8Weight


def _memory(tree):
    """Aliases that autograd does not watch, since it does not see a graph's writes either."""
    return tree_map_only(torch.Tensor, lambda own: own if isinstance(own, Fp8Weight) else own.data, tree)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait for the device"
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.ops.append((op, *_memory((args, kwargs or {}, result))))
        return result

    def replay(self):
        assert self.ops, "nothing was captured"
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, result in self.ops:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and 0 not in old.stride():  # a placeholder has no values
                        old.copy_(new)


@contextlib.contextmanager
def simulated_graphs(monkeypatch):
    # Layers take the direct route, as in a real capture. Only the reference's work is then visible as ops.
    monkeypatch.setattr("octavo.ops.library.in_dispatch_mode", lambda: False)
    for name, module in list(sys.modules.items()):
        if name.startswith("octavo.te.") and hasattr(module, "is_capturing"):
            monkeypatch.setattr(module, "is_capturing", lambda device: bool(_get_current_dispatch_mode()))
    monkeypatch.setattr("octavo.te.graph._on_gpu", lambda tensor: True)
    monkeypatch.setattr(torch.cuda.graphs, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: graph)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    for name in ("Stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    real = torch.cuda.make_graphed_callables

    def with_dirty_memory(*args):
        """Warm-up's gradients are uninitialised, which here means large."""
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty_like", lambda like, **kwargs: torch.full_like(like, 100, **kwargs))
            return real(*args)

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", with_dirty_memory)
    with octavo.backend("reference"):
        yield
