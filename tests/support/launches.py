"""Every launch of one Linear step on the `cuda` path, traced on the meta device.

`python -m tests.support.launches` prints the table in docs/gpu.md.
"""

import contextlib
import dataclasses
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import octavo
from octavo.core.plan import plan_for
from octavo.kernels.cuda import launch
from octavo.ops import linear
from tests.support.cases import QUANTISED
from tests.support.simulated_card import pretend

_FREE = ("empty", "new_empty", "empty_strided", "resize_", "detach", "_unsafe_view")


@dataclasses.dataclass
class Launch:
    name: str
    tensors: list
    kernel: object = None
    arguments: tuple = ()
    options: dict = dataclasses.field(default_factory=dict)

    @property
    def nbytes(self):
        """Each tensor counts once, as if it were read or written whole."""
        return sum(tensor.nbytes for tensor in {id(tensor): tensor for tensor in self.tensors}.values())


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def traced(arch):
    """PyTorch's meta kernels make their own checks, and raise if anything asks for a value."""
    launches = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            result = op(*arguments, **options or {})
            if not op.is_view and op.overloadpacket.__name__ not in _FREE:
                launches.append(Launch(op.overloadpacket.__name__, _tensors(arguments, result)))
            return result

    def record(kernel, programs, device, *arguments, **options):
        launches.append(Launch(kernel.fn.__name__, _tensors(arguments), kernel, arguments, options))

    real = launch.launch
    launch.zeroed_counters(1, torch.device("meta"))
    with pretend(arch) as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("octavo.kernels.cuda.") and getattr(module, "launch", None) is real:
                patch.setattr(module, "launch", record)
        with Recorder():
            yield launches


def linear_step(recipe, tokens=4096, in_features=4096, out_features=4096, dtype=torch.bfloat16):
    """The bodies of the two registered ops, for a layer with a bias."""
    text = octavo.recipe(recipe).to_json()
    plan = plan_for(text)

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    vectors = [empty(len(plan.slots), dtype=torch.float32) if plan.slots else None for _ in range(2)]
    stream, keep = empty(2, dtype=torch.int64), plan.x_for_weight.cast is not None
    x, w = empty(tokens, in_features), empty(out_features, in_features)
    y, *kept = linear.linear_forward(
        x,
        w,
        empty(out_features),
        *vectors,
        stream if plan.random_forward else None,
        text,
        "cuda",
        dtype,
        keep,
    )
    state = (*vectors, stream if plan.random_backward else None)
    return y, *linear.linear_backward(
        y, w, kept if keep else [x], *state, text, "cuda", in_features, dtype, dtype, dtype, True
    )


def adamw_step(state_format, dtype, tensors=2):
    weights = [torch.empty(100, 41, dtype=dtype, device="meta", requires_grad=True) for _ in range(tensors)]
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    optimizer = octavo.optim.AdamW(weights, state_format=state_format)
    optimizer.step()
    return optimizer


def table():
    lines = ["| Recipe | Hopper: launches | MiB | Blackwell: launches | MiB |", "|---|---|---|---|---|"]
    for recipe in ("bf16", *QUANTISED):
        cells = [f"`{recipe}`"]
        for arch in (90, 100):
            with traced(arch) as launches:
                linear_step(recipe)
            cells += [len(launches), round(sum(each.nbytes for each in launches) / 2**20)]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
