"""Plans and launches the cast, whose kernels are in `quantize_kernels.py`.

A cast takes up to three launches: an amax pass if a scale spans more than a tile, the cast itself, and a
recast if a delayed scale may turn out unusable. Fused ops use the same plan, with a prologue.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.kernels import reference
from octavo.kernels.common.operands import (
    FILLED_SLOTS,
    NO_STATE,
    CastRequest,
    CastResult,
    CastState,
    Quantized,
    ceil_div,
    round_up,
)
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.amax import FIRST_BLOCK, amax_kernel
from octavo.kernels.cuda.counters import zeroed_counters
from octavo.kernels.cuda.launch import Launcher, launcher, masked_or_not, require_memory
from octavo.kernels.cuda.layout import GemmOperand, gemm_shape, layout_for
from octavo.kernels.cuda.output_spec import OutputSpec, Tile, output_spec
from octavo.kernels.cuda.prologues import Prologue, prologue_for
from octavo.kernels.cuda.quantize_kernels import cast_kernel, recast_kernel, transpose_kernel
from octavo.kernels.runtime.registry import Kernel
from octavo.kernels.runtime.torch_internals import allocator

# With 64 elements a thread, a program's fixed work counts for little and many loads are in flight.
_LIGHT_TILES = (Tile(64, 128, 4), Tile(128, 128, 8))
# With 32 elements a thread, registers are left for random bits, a Hadamard transform or masks.
_TILES = (Tile(64, 128, 8), Tile(64, 64, 4), Tile(128, 64, 8), Tile(128, 128, 16), Tile(128, 128, 8))
_SPARSE_TILE = Tile(64, 64, 8)  # 16 elements a thread, which as wide values still fill 128-bit stores
_AMAX_TILE = _TRANSPOSE_TILE = Tile(64, 128, 4)
# A fused op's own arithmetic needs registers too.
_FUSED_LIGHT_TILES = (Tile(64, 64, 4), Tile(128, 128, 16))
_FUSED_TILES = (Tile(64, 64, 8), Tile(128, 128, 16))
_FUSED_FP4_TILE = Tile(64, 64, 4)  # 32 codes a thread fill one 128-bit store
_FUSED_AMAX_TILE = Tile(32, 128, 4)
_HALF_HEAD_TILE = Tile(128, 64, 4)  # all its columns have their RoPE partners on one side, in heads of 128
_NOT_BYTES = (torch.int8, torch.float8_e4m3fn)


def kernels(request: CastRequest, device: torch.device) -> dict[str, Kernel]:
    specs = output_specs(request, device)
    if not specs:
        return {}
    if any(_fills_registers(spec) and spec.layout.content == "values" for spec in specs):
        return {str(_SPARSE_TILE): _CastKernel(_SPARSE_TILE)}
    fitting = _fitting(_LIGHT_TILES, specs)[:1] * _is_light(specs) + _fitting(_TILES, specs)
    offered = list(dict.fromkeys(fitting))[: 2 if any(spec.hadamard for spec in specs) else 4]  # or it spills
    return {str(tile): _CastKernel(tile) for tile in offered}


@dataclasses.dataclass(frozen=True)
class _CastKernel:
    """The cast with one tile size, as the registry holds it."""

    tile: Tile

    def __call__(self, source: Tensor | tuple[Tensor, ...], request: CastRequest, state: CastState) -> Any:
        parts = source if isinstance(source, tuple) else (source,)
        heights, first = tuple([len(part) for part in parts]), parts[0]
        return self.plan(request, heights, first.shape[1], first.device)(source, state)

    def plan(self, request: CastRequest, heights: tuple[int, ...], cols: int, device: torch.device) -> Kernel:
        """Return `cast(source, state, amax)`. Several `heights` are matrices that are stacked row-wise."""
        specs = output_specs(request, device)
        if len(specs) == 2 and any(map(_fills_registers, specs)):
            first = request._replace(specs=request.specs[:1])
            second = request._replace(specs=request.specs[1:], sums_dtype=None)
            plans = [self.plan(own, heights, cols, device) for own in (first, second)]
            return functools.partial(_in_turn, plans[0], plans[1])
        prologue = prologue_for("stack" if len(heights) > 1 else "read", request.source_dtype, device)
        plan = CastPlan(request, (sum(heights), cols), device, prologue, self.tile)
        if len(heights) > 1:
            plan.tops = tuple([sum(heights[:count]) for count in range(1, len(heights))])
        if all(spec.cast for spec in request.specs):
            return plan
        return functools.partial(_with_uncast_operand, plan)


def _fills_registers(spec: OutputSpec) -> bool:
    """Whether this output needs a kernel of its own, as a second output or a fused op would spill."""
    return spec.hadamard and bool(spec.search)


def _in_turn(
    first: Kernel, second: Kernel, source: Any, state: CastState, amax: Tensor | None = None
) -> CastResult:
    operands, sums = first(source, state)
    return operands + second(source, state)[0], sums


def _with_uncast_operand(
    plan: "CastPlan", source: Any, state: CastState, amax: Tensor | None = None
) -> CastResult:
    """Run `plan`, and add the operand that the recipe leaves unquantised."""
    (operands, sums), request = plan(source, state), plan.request
    x = (torch.cat(source) if plan.tops else source.view(-1, source.shape[-1])).to(request.source_dtype)
    for index, spec in enumerate(request.specs):
        if spec.cast is None:
            plain = request._replace(specs=(spec,), sums_dtype=None)
            operands.insert(index, reference.reference_cast(x, plain, state)[0][0])
    return operands, sums


def output_specs(
    request: CastRequest, device: torch.device, may_be_empty: bool = False
) -> tuple[OutputSpec, ...]:
    arch = gpu.architecture(device)
    return tuple(
        output_spec(spec, layout_for(spec, request.plain_dtype, arch), arch, may_be_empty)
        for spec in request.specs
        if spec.cast
    )


def takes_amax(specs: Sequence[OutputSpec]) -> bool:
    """Whether a workspace that holds the tensor's amax spares the cast its amax pass."""
    early = [spec for spec in specs if spec.needs_amax_pass or spec.amax_from == "history"]
    return bool(early) and all(spec.needs_only_tensor_amax for spec in early)


def fused_cast(
    request: CastRequest | None,
    shape: tuple[int, int],
    device: torch.device,
    prologue: Prologue,
    widths: Sequence[int] = (),
) -> "CastPlan | None":
    """Return a cast of what `prologue` computes, or None if no one kernel can do both.

    `widths` are those of matrices that lie side by side in the result.
    """
    if request is None or not request.specs or not all(spec.cast for spec in request.specs):
        return None
    specs = output_specs(request, device)
    if any(map(_fills_registers, specs)):
        return None
    nibbles = any(
        spec.element.bits == 4 and spec.layout.content == "codes" and spec.arch >= gpu.BLACKWELL
        for spec in specs
    )
    lighter = {"norm": _LIGHT_TILES, "rope_gradient": (_HALF_HEAD_TILE, *_LIGHT_TILES)}
    light = lighter.get(prologue.op, _FUSED_LIGHT_TILES)
    tiles = light if _is_light(specs) else (_FUSED_FP4_TILE,) * nibbles + _FUSED_TILES
    tile = _fitting(tiles, specs)[0]
    if prologue.tiles > 1 and any(spec.needs_recast for spec in specs):
        return None
    if prologue.packed and shape[1] % 128:  # a tile or its padding would reach from one half into the other
        return None
    return CastPlan(request, shape, device, prologue, tile, widths)


def _is_light(specs: Sequence[OutputSpec]) -> bool:
    """Whether one hardware conversion gives each code, so that a thread has registers for a larger tile."""
    return all(
        spec.element.nan_code is not None
        and spec.arch >= gpu.ADA
        and spec.layout.content == "codes"
        and spec.amax_from != "grid"
        and not (spec.stochastic or spec.hadamard or spec.needs_recast)
        for spec in specs
    )


def _fitting(tiles: Sequence[Tile], specs: Sequence[OutputSpec]) -> list[Tile]:
    """Return the tiles that hold whole blocks of every output."""

    def holds_blocks(tile: Tile, spec: OutputSpec) -> bool:
        rows, cols = (tile.cols, tile.rows) if spec.transposed else (tile.rows, tile.cols)
        return spec.amax_from != "tile" or (spec.block_rows <= rows and spec.block_cols <= cols)

    return [tile for tile in tiles if all(holds_blocks(tile, spec) for spec in specs)]


def _register_limit(specs: Sequence[OutputSpec], tile: Tile, tiles: int) -> int:
    """Return `maxnreg`. 128 keeps 512 threads on an SM; given no limit, ptxas spills to fit more."""
    threads = 32 * tile.warps
    demanding = any(spec.stochastic or spec.hadamard or spec.needs_recast or spec.search for spec in specs)
    return min(255, 65536 // threads) if demanding or tiles * tile.rows * tile.cols > 32 * threads else 128


def _workspace_length(spec: OutputSpec, rows: int, cols: int) -> int:
    if not (spec.needs_amax_pass or spec.needs_recast):
        return 0
    blocks = {"row": rows, "grid": ceil_div(rows, spec.block_rows) * ceil_div(cols, spec.block_cols)}
    return round_up(FIRST_BLOCK.value + blocks.get(spec.amax_from, 0), 4)


class _Launches(NamedTuple):
    """The launches of a cast, either once its delayed scales are set or while a history may be empty."""

    workspace_lengths: list[int]  # outputs that share an amax have one workspace; empty if none is needed
    new_workspace: Callable[[], Tensor]  # for all of them
    amax_pass: Launcher | None
    amax_pass_outputs: tuple[int, int]  # the first and the last
    cast: Launcher
    recasts: list[tuple[int, Launcher]]


class CastPlan:
    """A cast of one shape, with its buffers, grids and kernels worked out. A call allocates and launches."""

    def __init__(
        self,
        request: CastRequest,
        shape: tuple[int, int],
        device: torch.device,
        prologue: Prologue,
        tile: Tile,
        widths: Sequence[int] = (),
    ) -> None:
        self.request, self.device, self._prologue, self._tile = request, device, prologue, tile
        self._on_gpu = device.type == "cuda"
        self.tops: tuple[int, ...] = ()
        self.specs = output_specs(request, device)
        self.takes_amax = takes_amax(self.specs)
        self._rows, self._cols = rows, cols = shape
        self._width = 2 * cols if prologue.packed else cols
        self._widths = widths or (cols,)
        self._shapes = [gemm_shape((rows, self._width), spec) for spec in request.specs if spec.cast]
        pairs = list(zip(self.specs, self._shapes, strict=True))
        buffers = [spec.layout.buffers(*size) for spec, size in pairs]
        self._outputs: list[Any] = [
            (*[part and allocator(*part, device) for part in parts], parts.data[0][1], spec.layout, size)
            for parts, (spec, size) in zip(buffers, pairs, strict=True)
        ]
        self._as_bytes = any(part and part[1] in _NOT_BYTES for parts in buffers for part in parts[:2])
        # The tiles must also pass over the outputs' padding.
        extents = [spec.layout.extent(*size)[:: -1 if spec.transposed else 1] for spec, size in pairs]
        self._extent = height, width = [max(extent[axis] for extent in extents) for axis in (0, 1)]
        self._across = ceil_div(cols if prologue.packed else width, tile.cols)
        self._programs = ceil_div(height, tile.rows) * self._across
        tiles = {"read": _AMAX_TILE, "stack": _AMAX_TILE, "rope_gradient": _HALF_HEAD_TILE}
        self._amax_tile = tiles.get(prologue.op, _FUSED_AMAX_TILE)
        self._amax_across = ceil_div(cols, self._amax_tile.cols)
        self._amax_programs = ceil_div(rows, self._amax_tile.rows) * self._amax_across
        self._delayed_slots = sum({1 << spec.slot for spec in self.specs if spec.amax_from == "history"})

    def __call__(self, source: Any, state: CastState, amax: Tensor | None = None) -> CastResult:
        """Cast `source`. If the plan `takes_amax`, `amax` may be a workspace that holds its amax already."""
        require_memory(source if type(source) is tuple else (source,), self.device)
        if self.tops:
            source = source, self.tops
        launches = self._steady if not self._delayed_slots or self.is_steady(state) else self._guarded
        workspaces: Sequence[Tensor | None] = None, None
        if amax is not None and self.takes_amax:
            workspaces = amax, amax
        elif launches.workspace_lengths:
            (workspaces,) = self._amax_pass(launches, source, (state,))
        target, result = self.allocate(state, workspaces)
        rows, cols, across = self._rows, self._cols, self._across
        launches.cast(self._programs, source, rows, cols, across, (target,), state.rank)
        for index, recast in launches.recasts:
            recast(self._programs, source, rows, cols, across, target[index], target[2], state.rank)
        return result

    def cast_pair(self, source: Any, states: Sequence[CastState]) -> list[CastResult]:
        """Cast the two matrices that one prologue computes, each for its own layer."""
        require_memory(source, self.device)
        steady = not self._delayed_slots or all(map(self.is_steady, states))
        launches, workspaces = self._steady if steady else self._guarded, [(None, None)] * 2
        if launches.workspace_lengths:
            workspaces = self._amax_pass(launches, source, states)
        first, second = map(self.allocate, states, workspaces)
        targets = first[0], second[0]
        launches.cast(self._programs, source, self._rows, self._cols, self._across, targets, states[0].rank)
        return [first[1], second[1]]

    def find_amax(self, source: Any) -> Tensor:
        """Run only the amax pass, for a matrix that is cast more than once. Return the workspace."""
        require_memory((source,), self.device)
        return self._amax_pass(self._steady, (source, self.tops) if self.tops else source, (NO_STATE,))[0][0]

    def is_steady(self, state: CastState) -> bool:
        """Whether the host knows that the delayed scales are set, so that no amax pass is needed.

        A CUDA graph must keep that pass, since weights that are loaded after the capture empty the histories.
        """
        unknown = self._delayed_slots & ~getattr(state.scales, FILLED_SLOTS, 0)
        for scales in state.sibling_scales:
            unknown |= self._delayed_slots & ~getattr(scales, FILLED_SLOTS, 0)
        return not (unknown or (self._on_gpu and torch.cuda.is_current_stream_capturing()))

    def allocate(self, state: CastState, workspaces: Sequence[Tensor | None]) -> tuple[Any, CastResult]:
        """Allocate the outputs. Return the kernel's `target` argument, and the result that it will fill."""
        device, empty = self.device, torch.empty
        outputs: list[Any] = [None, None]
        operands: list[Any] = []
        for index, (new_data, new_scales, new_tensor_scale, pitch, layout, shape) in enumerate(self._outputs):
            data = new_data()
            scales = new_scales and new_scales()
            tensor_scale = new_tensor_scale and new_tensor_scale()
            if layout.for_gemm:  # without the constructor, which is a Python function
                operands.append(tuple.__new__(GemmOperand, (data, scales, tensor_scale, layout, shape)))
            else:
                operands.append(Quantized(data, scales, tensor_scale, layout.cast, shape, axis=1))
            if self._as_bytes:
                data, scales = as_bytes(data), as_bytes(scales)
            outputs[index] = data, pitch, scales, tensor_scale, workspaces[index]
        sums = total = None
        if self.request.sums_dtype is not None:
            total = empty(self._width, dtype=self.request.sums_dtype, device=device)
            bands = ceil_div(self._rows, self._tile.rows)
            partial = empty((bands, self._width), dtype=torch.float32, device=device)
            sums = partial, total, self._counters()
        scales, amax, rng, _, sibling_amaxes, sibling_scales, _ = state
        known = None if scales is None else (scales, *sibling_scales)
        records = None if amax is None else (amax, *sibling_amaxes)
        return (*outputs, (known, records, rng), sums), (operands, total)

    def _counters(self) -> Tensor:
        count = ceil_div(self._extent[1], self._tile.cols)
        if self._prologue.targets > 1:  # two matrices count at the same time
            return torch.zeros(count, dtype=torch.int32, device=self.device)
        return zeroed_counters(count, self.device)

    def _amax_pass(self, launches: _Launches, source: Any, states: Sequence[CastState]) -> list[Any]:
        """Launch the amax pass, and return each matrix's two workspaces."""
        lengths, new_workspace, amax_pass, (first, last), _, _ = launches
        workspaces: list[Any] = []
        targets: tuple[Any, ...] = ()
        for state in states:
            zeros = new_workspace().zero_()
            own = (zeros, zeros) if len(lengths) == 1 else zeros.split_with_sizes(lengths)
            workspaces.append(own)
            known = None if state.scales is None else (state.scales, *state.sibling_scales)
            targets += ((known, own[first], own[last]),)
        if amax_pass is not None:
            amax_pass(self._amax_programs, source, self._rows, self._cols, self._amax_across, targets)
        return workspaces

    @functools.cached_property
    def _steady(self) -> _Launches:
        return self._launches(self.specs)

    @functools.cached_property
    def _guarded(self) -> _Launches:
        return self._launches(output_specs(self.request, self.device, may_be_empty=True))

    def _launches(self, specs: tuple[OutputSpec, ...]) -> _Launches:
        shared = len(specs) == 2 and specs[0].salt == specs[1].salt and specs[0].amax_from != "grid"
        distinct = specs[:1] if shared else specs
        lengths = [_workspace_length(spec, *size) for spec, size in zip(distinct, self._shapes, strict=False)]
        early = tuple([index for index, spec in enumerate(distinct) if spec.needs_amax_pass])
        limit, amax_pass = _register_limit(specs, self._tile, self._prologue.tiles), None
        if early:
            constants = (*[specs[index] for index in early], None)[:2]
            amax_pass = self._launcher(amax_kernel, (*constants, self._prologue), self._amax_tile, 255)
        return _Launches(
            lengths if any(lengths) else [],
            allocator((sum(lengths),), torch.int32, self.device),
            amax_pass,
            (early[0], early[-1]) if early else (0, 0),
            self._launcher(cast_kernel, (*(*specs, None)[:2], self._prologue), self._tile, limit),
            [
                (index, self._launcher(recast_kernel, (spec, self._prologue), self._tile, limit))
                for index, spec in enumerate(specs)
                if spec.needs_recast
            ],
        )

    def _launcher(self, kernel: Any, constants: tuple[Any, ...], tile: Tile, registers: int) -> Launcher:
        # A fused multiply-add would round once where `reference` rounds twice.
        options = {"num_warps": tile.warps, "maxnreg": registers, "enable_fp_fusion": False}

        def make(aligned: bool) -> Launcher:
            variant = dataclasses.replace(tile, aligned=aligned)
            return launcher(kernel, self.device, *constants, variant, checks_memory=False, **options)

        columns_fit = self._extent[1] == self._width and not any(own % tile.cols for own in self._widths)
        rows_fit = self._extent[0] == self._rows and self._rows % tile.rows == 0
        return masked_or_not(make, columns_fit and rows_fit, columns_fit)

    @functools.cached_property
    def can_go_by_rows(self) -> bool:
        """Whether a kernel that holds whole rows may write the rowwise codes, with `transpose` after it."""
        first, last = self.specs[0], self.specs[-1]
        one_scale = len(self.specs) == 2 and first.amax_from == "history" and first.salt == last.salt
        unpadded = self._extent[1] == self._cols and self.request.sums_dtype is None
        return one_scale and _is_light(self.specs) and unpadded

    def transpose(self, target: tuple[Any, ...]) -> None:
        """Write the columnwise codes from the rowwise ones that another kernel wrote into `target`."""
        programs, across, launch = self._transposition
        launch(programs, target[0], target[1], self._rows, self._cols, across)

    @functools.cached_property
    def _transposition(self) -> tuple[int, int, Launcher]:
        tile = _TRANSPOSE_TILE
        across = ceil_div(self._cols, tile.cols)
        programs = ceil_div(self._extent[0], tile.rows) * across
        return programs, across, self._launcher(transpose_kernel, (), tile, 128)


def as_bytes(part: Tensor | None) -> Any:
    """View int8 and E4M3 tensors as uint8, so that one compiled kernel serves them all."""
    return part.view(torch.uint8) if part is not None and part.dtype in _NOT_BYTES else part
