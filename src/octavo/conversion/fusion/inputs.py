"""Finds the ranks and dtypes of input for which a module's own code behaves as it did in the probe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from octavo.conversion.fusion.dependencies import Dependencies
from octavo.conversion.fusion.guard import Inputs
from octavo.conversion.fusion.module import CannotFuse
from octavo.conversion.fusion.probe import random_values

_LEADING_AXES = ((), (12,), (4, 3), (2, 2, 3), (2, 1, 2, 3), (1, 2, 2, 1, 3))
_TOLERANCES = {torch.float64: 2e-5, torch.float32: 0.1, torch.bfloat16: 0.1, torch.float16: 0.1}
# The smallest lets an epsilon count, and the square of the largest fits float16.
_MAGNITUDES = (3e-3, 1.0, 1.0, 30.0)
# The tensor methods that give Python a tensor's values, and those that give its size or place.
_VALUES = {"__bool__", "__float__", "__int__", "item", "tolist", "numpy", "equal", "allclose"}
_TRAITS = {"shape", "size", "__len__", "numel", "stride", "is_contiguous", "device", "is_cuda", "is_cpu"}


class _TensorQueries(TorchFunctionMode):
    """Records the calls that read any tensor's values, and all calls on tensors derived from the input."""

    def __init__(self) -> None:
        super().__init__()
        self.asked: set[str] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        if name in _VALUES or (args and isinstance(args[0], Tensor) and args[0].requires_grad):
            self.asked.add(name)
        return function(*args, **kwargs or {})


def verified_inputs(stock: nn.Module, shape: tuple[int, ...], dependencies: Dependencies) -> Inputs:
    """Try each rank and dtype of input, and return those that give the float64 result.

    `stock` is a probe clone that has agreed with the fused op in float64, and its parameters are changed
    here. `shape` is the shape of the input's last axes. It raises `CannotFuse` if the code may branch on
    sizes or values, since those cannot all be tried.
    """
    if dependencies.tensors:
        raise CannotFuse(f"its code reads the tensor {dependencies.tensors[0]!r}, which may change unseen")
    rows = torch.stack([(random_values(3, *shape) + 0.5) * size for size in _MAGNITUDES]).bfloat16().double()
    stock.double().requires_grad_(False)
    modes = (True, False) if dependencies.branches else (True,)
    with _TensorQueries() as queries:
        for training in modes:
            expected = stock.train(training)(rows.clone().requires_grad_() * 1).detach().flatten(0, 1)
    if asked := queries.asked & (_VALUES | _TRAITS if dependencies.branches else _VALUES):
        raise CannotFuse(
            f"its code may branch on its input ({min(asked)}), so a probe cannot cover all inputs"
        )

    def matches(x: Tensor, wanted: Tensor) -> bool:
        try:
            results = [stock.train(training)(x.clone()) for training in modes]
        except Exception:  # such an input runs the module's own code, which raises for the user
            return False
        limits, wanted = _TOLERANCES[x.dtype] * wanted.flatten(1).norm(dim=1), wanted.flatten(1)
        return all(
            (y.shape, y.dtype) == (x.shape, x.dtype)
            and bool(((y.reshape(wanted.shape) - wanted).norm(dim=1) <= limits).all())
            for y in results
        )

    ranks = [
        len(axes) + len(shape)
        for axes in _LEADING_AXES
        if (matches(rows.view(*axes, *shape), expected) if axes else matches(rows[1, 0], expected[3:4]))
    ]
    dtypes = []
    for dtype in _TOLERANCES:
        stock.to(dtype)
        if matches(rows.to(dtype), expected):
            dtypes.append(dtype)
    return Inputs(tuple(ranks), tuple(dtypes))
