"""One decoding step of a pre-norm transformer layer with packed weights, in float32.

    q, k, v = rope(norm(x) · Wqᵀ), rope(norm(x) · Wkᵀ), norm(x) · Wvᵀ
    h = x + attended · Woᵀ
    y = h + (silu(norm(h) · Wgateᵀ) ⊙ (norm(h) · Wupᵀ)) · Wdownᵀ

For one token, Python takes longer between kernels than they take. So the step is two `Program`s on buffers of
its own, with attention between them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.kernels.cpu import simd
from octavo.kernels.cpu.arithmetic import exponential, lane_sum, multiply_add, splat, square_root
from octavo.kernels.cpu.elements import bits_of
from octavo.kernels.cpu.launch import Kernel, Launch, Program, TaskRange
from octavo.kernels.cpu.rows import Rows, Span, float_argument, spans
from octavo.kernels.cpu.simd import F32, Value, Variable


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class Linear(NamedTuple):
    call: Any  # a prepared GEMM from the codes
    bias: Tensor | None
    outputs: int


def _rows(pitch: Value | int, *addresses: Value) -> list[Rows]:
    return [Rows(address, torch.float32, pitch) for address in addresses]


@Kernel
def _normalise(
    _: None, assigned: TaskRange, x: Value, y: Value, weight: Value, cols: Value, epsilon: Value
) -> None:
    """Compute RMSNorm: y = x · weight / √(mean(x²) + epsilon)."""
    (source, target), (weights,) = _rows(cols, x, y), _rows(0, weight)
    for row in simd.loop(assigned.first, assigned.last):
        squares = Variable(splat(0.0))
        for span in spans(cols, True):
            values = source.load(row, span)
            squares.set(multiply_add(values, values, squares.get()))
        factor = 1.0 / square_root(lane_sum(squares.get()) / cols.to(F32) + float_argument(epsilon))
        for span in spans(cols, True):
            target.store(row, span, source.load(row, span) * factor * weights.load(row, span))


@Kernel
def _rope(_: None, assigned: TaskRange, x: Value, cos: Value, sin: Value, heads: Value, half: Value) -> None:
    """Apply RoPE in place. A row is one head, and the tables have a row for each sample."""
    values, cosines, sines = _rows(half * 2, x, cos, sin)
    for row in simd.loop(assigned.first, assigned.last):
        for low in spans(half, True):
            high, sample = Span(low.col + half, low.left), row // heads
            a, b = values.load(row, low), values.load(row, high)
            values.store(row, low, a * cosines.load(sample, low) - b * sines.load(sample, low))
            values.store(row, high, b * cosines.load(sample, high) + a * sines.load(sample, high))


@Kernel
def _combine(gated: bool, assigned: TaskRange, first: Value, second: Value, count: Value) -> None:
    """Replace `first` with silu(first) · second if `gated`, or else with first + second."""
    target, other = _rows(0, first, second)
    for span in spans(count, True):
        a, b = target.load(assigned.first, span), other.load(assigned.first, span)
        target.store(assigned.first, span, a / (1.0 + exponential(0.0 - a)) * b if gated else a + b)


class BlockStep:
    """The step of one layer, whose parts are named as in transformers. It serves one caller at a time."""

    def __init__(
        self, batch: int, head_size: int, layers: Mapping[str, Linear], norms: Mapping[str, Norm]
    ) -> None:
        self._batch, self._layers, self._norms = batch, layers, norms
        self._buffers: list[Tensor] = []
        self._hidden, normed, update = (self._buffer(layers["o_proj"].outputs) for _ in range(3))
        q, k, v, gate, up = (
            self._buffer(layers[f"{own}_proj"].outputs) for own in ["q", "k", "v", "gate", "up"]
        )
        attended = self._buffer(q.shape[2])
        self._cos, self._sin = self._buffer(head_size), self._buffer(head_size)
        # The queries that share a key stand where a sequence would, so nothing need be repeated.
        grouped = (batch, k.shape[2] // head_size, -1, head_size)
        self._queries, self._keys, self._values, self._attended = (
            own.view(grouped) for own in (q, k, v, attended)
        )
        self._before = Program(
            [
                self._norm("input_layernorm", self._hidden, normed),
                *(self._gemm(name, normed, y) for name, y in (("q_proj", q), ("k_proj", k), ("v_proj", v))),
                *(self._norm(name, x, x) for name, x in (("q_norm", q), ("k_norm", k)) if name in norms),
                *(self._rope_launch(x, head_size) for x in (q, k)),
            ]
        )
        residual = _combine.launch_with(False, 1, 1, self._hidden, update, update.numel())
        self._after = Program(
            [
                self._gemm("o_proj", attended, update),
                residual,
                self._norm("post_attention_layernorm", self._hidden, normed),
                self._gemm("gate_proj", normed, gate),
                self._gemm("up_proj", normed, up),
                _combine.launch_with(True, 1, 1, gate, up, gate.numel()),
                self._gemm("down_proj", gate, update),
                residual,
            ]
        )

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the grouped queries, which last until the next step, and new keys and values."""
        self._hidden.copy_(x)
        self._cos.copy_(cos)
        self._sin.copy_(sin)
        self._before()
        return self._queries, self._keys.clone(), self._values.clone()

    def finish(self, attended: Tensor) -> Tensor:
        """Return the layer's output, given that of attention."""
        self._attended.copy_(attended)
        self._after()
        return self._hidden.clone()

    def _buffer(self, width: int) -> Tensor:
        self._buffers.append(torch.zeros(self._batch, 1, width, dtype=torch.float32, device="cpu"))
        return self._buffers[-1]

    def _gemm(self, name: str, x: Tensor, y: Tensor) -> Launch:
        launch, scratch = self._layers[name].call.launch_with(x, y, self._layers[name].bias)
        self._buffers.append(scratch)
        return launch

    def _norm(self, name: str, x: Tensor, y: Tensor) -> Launch:
        weight, epsilon = self._norms[name]
        cols = len(weight)
        return _normalise.launch_with(None, x.numel() // cols, 1, x, y, weight, cols, bits_of(epsilon))

    def _rope_launch(self, x: Tensor, head_size: int) -> Launch:
        sizes = (x.shape[2] // head_size, head_size // 2)
        return _rope.launch_with(None, x.numel() // head_size, 1, x, self._cos, self._sin, *sizes)
