"""Plans a tensor-core GEMM, cuBLASLt's or Triton's, from its operands' layouts and shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec
from octavo.core.recipe import Product
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.dequantize import widened, widening
from octavo.kernels.cuda.layout import GemmOperand, Layout, gemm_shape, layout_for

Gemm = Callable[[GemmOperand, GemmOperand, Tensor | None], Tensor]


class GemmProblem(NamedTuple):
    """The GEMM [m, k] · [n, k]ᵀ, with the layouts in which it reads its operands."""

    a: Layout
    b: Layout
    m: int
    n: int
    k: int
    product: Product
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class GemmKernel:
    """A registry kernel that first widens operands which were saved packed, where its GEMM needs that."""

    planner: Callable[[GemmProblem], Gemm]
    plain: torch.dtype | None = None  # what an emulated GEMM's unquantised operands would be

    def __call__(
        self, lhs: GemmOperand, rhs: GemmOperand, product: Product, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        sizes = lhs.shape[0], *rhs.shape
        problem = GemmProblem(lhs.layout, rhs.layout, *sizes, product, dtype, lhs.device)  # type: ignore[call-arg, arg-type]
        return self._planned(problem)(lhs, rhs, bias)

    def plan(
        self,
        specs: tuple[OperandSpec, OperandSpec],
        shapes: tuple[tuple[int, int], tuple[int, int]],
        plain: torch.dtype,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Gemm:
        """Return `gemm(lhs, rhs, bias)`. `shapes` are those of the matrices before they were cast."""
        a, b = (layout_for(spec, plain, gpu.architecture(device)) for spec in specs)
        (m, k), (n, _) = map(gemm_shape, shapes, specs)
        return self._planned(GemmProblem(a, b, m, n, k, specs[0].product, dtype, device))

    def _planned(self, problem: GemmProblem) -> Gemm:
        a, b = (widening(layout, problem.product, self.plain, problem.device) for layout in problem[:2])
        gemm = self.planner(problem._replace(a=a or problem.a, b=b or problem.b))
        if a is None and b is None:
            return gemm
        return lambda lhs, rhs, bias: gemm(widened(lhs, a) if a else lhs, widened(rhs, b) if b else rhs, bias)
