"""Times single casts and GEMMs."""

import functools
from collections.abc import Callable, Iterator

import torch

from octavo.bench.measure import Row, Setting, narrowest_bits, ratio_rows
from octavo.bench.peers import peer_casts
from octavo.core import presets
from octavo.core.cast import Cast
from octavo.core.operand_plan import codes_spec, plan_for
from octavo.kernels.common.operands import CastRequest, CastState
from octavo.kernels.runtime.backends import backend_name
from octavo.kernels.runtime.timer import Work
from octavo.ops.matmul import matmul
from octavo.ops.quantize import cast_matrix, quantize


def _nearest_casts(recipes: tuple[str, ...]) -> dict[str, Cast]:
    """Returns the recipes' distinct casts that round to nearest, by their names."""
    products = [product for name in recipes for product in presets.recipe(name).products]
    casts = [
        cast for product in products for cast in (product.lhs, product.rhs) if cast and not cast.stochastic
    ]
    return {str(cast): cast for cast in casts}


def _warm_state(device: torch.device) -> CastState:
    """Returns scaling state as in the middle of a run, when the delayed scales are known."""
    rng_state = torch.zeros(2, dtype=torch.int64, device=device)
    return CastState(torch.full((6,), 64.0, device=device), torch.zeros(6, device=device), rng_state)


def casts(setting: Setting) -> Iterator[Row]:
    """Times each cast against a copy into existing memory, although the casts allocate their output."""
    x = setting.random(setting.cast_size, setting.cast_size)
    copy = setting.random(setting.cast_size, setting.cast_size)
    backend, state = backend_name(setting.device), _warm_state(setting.device)

    def cast_work(cast: Cast) -> Work:
        if cast.delayed:
            return functools.partial(
                cast_matrix, backend, x, CastRequest((codes_spec(cast, 1),), x.dtype, x.dtype), state
            )
        return functools.partial(quantize, x, cast)

    def target(cast: Cast) -> float | None:
        if not setting.on_gpu:
            return 2.0 if cast.element.bits == 8 else 3.0
        one_pass = cast.delayed or (cast.block not in (None, (1, -1)) and cast.scale != "e4m3")
        moved = x.nbytes + quantize(x, cast).nbytes
        return moved / (2 * x.nbytes) / 0.9 if one_pass else None  # 90% of the copy's bandwidth

    ours = _nearest_casts(setting.recipes)
    candidates: dict[str, Callable[[], Work]] = {
        name: functools.partial(cast_work, cast) for name, cast in ours.items()
    }
    candidates |= {name: functools.partial(functools.partial, cast, x) for name, cast in peer_casts().items()}
    targets = {name: target(cast) for name, cast in ours.items()}
    return ratio_rows(setting, ("a copy", lambda: copy.copy_(x)), candidates, targets, device_time=True)


def gradient_casts(setting: Setting) -> Iterator[Row]:
    """Times the cast of one gradient to the rowwise and columnwise outputs that backward's GEMMs read."""
    g, copy = (setting.random(setting.cast_size, setting.cast_size) for _ in range(2))
    backend, state = backend_name(setting.device), _warm_state(setting.device)

    def cast_work(name: str) -> Work:
        plan = plan_for(presets.recipe(name).to_json())
        request = CastRequest((plan.g_for_input, plan.g_for_weight), g.dtype, g.dtype)
        return functools.partial(cast_matrix, backend, g, request, state)

    quantised = [name for name in setting.recipes if narrowest_bits(presets.recipe(name))]
    candidates = {name: functools.partial(cast_work, name) for name in quantised}
    return ratio_rows(setting, ("a copy", lambda: copy.copy_(g)), candidates, {}, device_time=True)


def gemms(setting: Setting) -> Iterator[Row]:
    """Times the forward GEMM alone, with its operands already cast."""
    in_features, out_features = setting.linears[0]
    x, w = setting.random(setting.tokens, in_features), setting.random(out_features, in_features)
    backend, state = backend_name(setting.device), _warm_state(setting.device)

    def gemm_work(name: str) -> Work:
        plan = plan_for(presets.recipe(name).to_json())
        specs, plain = (plan.x_forward, plan.w_forward), plan.dtype or x.dtype
        lhs, rhs = (
            cast_matrix(backend, matrix, CastRequest((spec,), x.dtype, plain), state)[0][0]
            for matrix, spec in zip((x, w), specs, strict=True)
        )
        return functools.partial(matmul, backend, (lhs, rhs), specs, None, plain, x.dtype)

    candidates = {name: functools.partial(gemm_work, name) for name in setting.recipes}
    return ratio_rows(setting, (setting.dtype_name, lambda: x @ w.T), candidates, {}, device_time=True)
