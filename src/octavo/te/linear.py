"""Implements `Linear`, `LayerNormLinear`, `LayerNormMLP` and `GroupedLinear`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import UsageError, require_choice, require_integer
from octavo.kernels.common.operands import NO_STATE
from octavo.nn.autograd import merged_linear
from octavo.nn.fused.activation import activate
from octavo.nn.fused.consumers import Consumers, prequantized
from octavo.nn.fused.norm import NormKind, normalise
from octavo.nn.grouped import grouped_linear
from octavo.nn.norm import Device
from octavo.nn.prequantized_input import already_saved
from octavo.ops.grouped import require_sizes
from octavo.ops.weight_cache import reused
from octavo.te.activations import FUSED, check_activation, is_gated, unfused
from octavo.te.arguments import ordered
from octavo.te.attributes import fixed, norm_option
from octavo.te.context import checkpoint as recomputed
from octavo.te.context import region
from octavo.te.distributed import shard_size
from octavo.te.module import GemmModule, Initialiser, biased, forked, in_activation_dtype

Split = Sequence[str] | Mapping[str, int] | None
GetTracker = Callable[[], Any] | None


def _parts(split: Split, size: int) -> dict[str, int]:
    """Map the name prefix of each part of `parameters_split` to its number of output features."""
    if split is None:
        return {"": size}
    sizes = split if isinstance(split, Mapping) else dict.fromkeys(split, size // max(len(split), 1))
    if sum(sizes.values()) != size or not sizes:
        raise UsageError(
            f"parameters_split={split!r} does not divide the {size} output features among its names."
        )
    return {name.rstrip("_") + "_": share for name, share in sizes.items()}


def _results(y: Tensor, *extras: Tensor | None) -> Any:
    """Return `y` alone, or a tuple of `y` and those `extras` that are not None."""
    wanted = [extra for extra in extras if extra is not None]
    return (y, *wanted) if wanted else y


def _shard_sizes(sizes: tuple[int, int], parallel_mode: str | None, tp_size: int) -> tuple[int, int]:
    """Return one rank's numbers of input and output features."""
    if parallel_mode is not None:
        require_choice("parallel_mode", parallel_mode, ("column", "row"))
    return (
        shard_size("in_features", sizes[0], tp_size if parallel_mode == "row" else 1),
        shard_size("out_features", sizes[1], tp_size if parallel_mode == "column" else 1),
    )


class _Projection(GemmModule):
    """The base of a layer with one linear map, whose weight may be split into several parameters."""

    parallel_mode: str | None = None
    return_bias: bool
    use_bias = fixed("use_bias")

    def _add_weights(
        self, out_features: int, split: Split, initialiser: Initialiser | None, bias: bool
    ) -> None:
        """`out_features` and `split` count the features of all ranks."""
        ranks, by_row = out_features // self.out_features if out_features else 1, self.parallel_mode == "row"
        parts = {
            prefix: shard_size(f"parameters_split's {prefix}weight", share, ranks)
            for prefix, share in _parts(split, out_features).items()
        }
        for prefix, share in parts.items():
            self._add(prefix + "weight", (share, self.in_features), initialiser, axis=int(by_row))
        for prefix, share in parts.items():
            self._add(
                prefix + "bias", (share,), nn.init.zeros_, bias, 0 if self.parallel_mode == "column" else None
            )
        self.use_bias = bias
        self.bias_names = [prefix + "bias" for prefix in parts]
        self._finish([prefix + "weight" for prefix in parts])

    def _exchanges(self, mode: str) -> bool:
        return self.tp_size > 1 and self.parallel_mode == mode

    def merges(self) -> bool:
        """Whether the parts of a split weight run as one GEMM, under one scale, in the enclosing region."""
        recipe, given = region().recipe, self._parameters  # `getattr` finds a parameter slowly
        weights: list[Any] = [
            given[name] if name in given else getattr(self, name) for name in self.weight_names
        ]
        return (
            len(weights) > 1
            and recipe is not None
            and recipe.forward.rhs is not None
            and not self.fuse_wgrad_accumulation
            and not self._has_children()
            and all(type(own) in (Tensor, nn.Parameter) for own in weights)
            and len({own.requires_grad for own in weights}) == 1
        )

    def _project(self, x: Tensor, is_first: bool | None) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the bias if it is to be returned and not added."""
        self._start_microbatch(is_first)
        biases = [getattr(self, name) for name in self.bias_names]
        adds_later = self.return_bias or self._exchanges("row")
        if len(biases) == 1:
            y = self._gemm(x, 0, None if adds_later else biases[0], is_first)
        elif self.merges() and self._follow_region():
            weights = [getattr(self, name) for name in self.weight_names]
            scalings = [self._scaling_for(weight, index) for index, weight in enumerate(weights)]
            weights = [self._for_gemm(*own, is_first) for own in zip(weights, scalings, strict=True)]
            bias = None if adds_later or not biases[0].numel() else torch.cat(biases)
            y = merged_linear(x, weights, bias, scalings, self.training)
        else:
            given = enumerate([None] * len(biases) if adds_later else biases)
            y = torch.cat([self._gemm(x, index, bias, is_first) for index, bias in given], -1)
        if not adds_later:
            return y, None
        bias = biases[0] if len(biases) == 1 else torch.cat(biases)
        if self._exchanges("row"):
            y = self._from_rows(y, None if self.return_bias else bias)
        return y, bias.to(y.dtype) if self.return_bias else None


class _NormFirst(GemmModule):
    """The base of a layer that starts with a norm."""

    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None
    return_layernorm_output: bool
    return_layernorm_output_gathered = False
    eps, zero_centered_gamma = norm_option("eps"), norm_option("zero_centered_gamma")
    normalization = fixed("normalization")

    def _add_norm(self, width: int, eps: float, normalization: str, zero_centered: bool) -> None:
        require_choice("normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.normalization = normalization
        self._norm = NormKind((width,), eps, normalization == "LayerNorm", zero_centered, "input")
        self._add("layer_norm_weight", (width,), nn.init.zeros_ if zero_centered else nn.init.ones_)
        if self._norm.centred:
            self._add("layer_norm_bias", (width,), nn.init.zeros_)
        else:
            self.layer_norm_bias = None

    def _normed(self, x: Tensor, index: int | None, by_column: bool) -> tuple[Tensor, Tensor | None]:
        """Return the input of GEMM `index`, and the norm's output if the layer returns that too."""
        consumers = self._consumers(self.return_layernorm_output, index)
        if by_column:  # the GEMM reads what the ranks exchange
            consumers = Consumers(save_fp8=consumers.save_fp8)
        parameters = self.layer_norm_weight, self.layer_norm_bias
        own = normalise(in_activation_dtype(x), None, *parameters, self._norm, consumers)[0]
        whole = self._to_columns(own) if by_column else own
        if not self.return_layernorm_output:
            return whole, None
        return whole, whole if self.return_layernorm_output_gathered and self.sequence_parallel else own


class Linear(_Projection):
    """Computes `inp @ weight.T + bias`, in low precision inside `autocast`.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        init_method: A function that initialises a weight in place. The default is normal with std 0.023.
        bias: Whether the layer has a bias.
        return_bias: Whether `forward` returns the bias and does not add it.
        params_dtype: The parameters' dtype. The default is PyTorch's.
        parameters_split: Names that split the weight and bias into equal parameters, or a dict from names to
            sizes.
        device: The parameters' device. The default is a GPU if there is one.
        save_original_input: Whether backward casts the input again, so that no codes are saved.
        fuse_wgrad_accumulation: Whether backward adds a weight's gradient to its `main_grad`, which you
            allocate, and leaves its `grad` alone.
        tp_group: The process group that shares the weight.
        tp_size: Its size, if `set_tensor_parallel_group` gives the group later.
        parallel_mode: "column" to split the output features among the group, "row" to split the input
            features and sum the outputs, or None.
        sequence_parallel: Whether the ranks split the first axis of a column layer's input, and of a row
            layer's output.
        get_rng_state_tracker: A function that returns the `CudaRNGStatesTracker` to draw weights from.
        rng_tracker_name: The name of that tracker's stream.
        ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_dgrad, ub_bulk_wgrad, ub_name,
            symmetric_ar_type, name: Ignored.
        delay_wgrad_compute: Refused unless it is False.

    Raises:
        UsageError: If an argument is refused or unknown, or `parameters_split` does not add up to
            `out_features`.
    """

    @ordered(
        """in_features out_features sequence_parallel fuse_wgrad_accumulation tp_group tp_size
        get_rng_state_tracker rng_tracker_name init_method bias return_bias params_dtype parallel_mode
        parameters_split device ub_overlap_ag ub_overlap_rs ub_overlap_rs_dgrad ub_bulk_dgrad ub_bulk_wgrad
        ub_name delay_wgrad_compute symmetric_ar_type save_original_input name"""
    )
    def __init__(
        self,
        in_features: int,
        out_features: int,
        init_method: Initialiser | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parameters_split: Split = None,
        device: Device = None,
        save_original_input: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: GetTracker = None,
        parallel_mode: str | None = None,
        rng_tracker_name: str | None = None,
    ) -> None:
        super().__init__(device, params_dtype, fuse_wgrad_accumulation, tp_group, tp_size, sequence_parallel)
        self.return_bias, self.save_original_input = return_bias, save_original_input
        self.parallel_mode, sizes = parallel_mode, (in_features, out_features)
        self.in_features, self.out_features = _shard_sizes(sizes, parallel_mode, self.tp_size)
        initialiser = forked(init_method, get_rng_state_tracker, rng_tracker_name)
        self._add_weights(out_features, parameters_split, initialiser, bias)

    @ordered("inp is_first_microbatch fp8_output fp8_grad")
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Apply the layer.

        Args:
            inp: The input, of shape [..., in_features].
            is_first_microbatch: True for the first micro-batch of a step, and False for the others, which
                reuse its casts of the weight. True also overwrites `main_grad`.
            fp8_output, fp8_grad: Refused unless left at the default.

        Returns:
            The output of shape [..., out_features], or (output, bias) with `return_bias`.

        Raises:
            UsageError: If an argument is refused.
            TensorError: If the input does not fit the weight.
        """
        x = self._to_columns(inp) if self._exchanges("column") else inp
        if self.save_original_input:
            x = already_saved(x.view_as(x))
        elif len(self.weight_names) > 1 and not self.merges():
            x = prequantized(x, self._consumers(materialize=True))
        return _results(*self._project(x, is_first_microbatch))


class LayerNormLinear(_NormFirst, _Projection):
    """A norm followed by a linear layer. Inside `autocast`, the norm's kernel also casts its output.

    Args:
        in_features, out_features, init_method, bias, return_bias, params_dtype, parameters_split, device,
            fuse_wgrad_accumulation, tp_group, tp_size, parallel_mode, sequence_parallel,
            get_rng_state_tracker: As in `Linear`.
        eps: The norm's epsilon.
        normalization: "LayerNorm" or "RMSNorm".
        return_layernorm_output: Whether `forward` also returns the norm's output.
        zero_centered_gamma: Whether the norm multiplies by 1 + weight, with a weight that starts at zero.
        return_layernorm_output_gathered: Whether that output has all ranks' rows under `sequence_parallel`.
        ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_wgrad, ub_bulk_dgrad, ub_name,
            symmetric_ar_type, name: Ignored.
        delay_wgrad_compute: Refused unless it is False.

    Raises:
        UsageError: If an argument is refused or unknown, or `parameters_split` does not add up to
            `out_features`.
    """

    @ordered(
        """in_features out_features eps sequence_parallel fuse_wgrad_accumulation tp_group tp_size
        get_rng_state_tracker init_method bias normalization return_bias params_dtype parallel_mode
        return_layernorm_output return_layernorm_output_gathered parameters_split zero_centered_gamma device
        ub_overlap_ag ub_overlap_rs ub_overlap_rs_dgrad ub_bulk_wgrad ub_bulk_dgrad ub_name
        delay_wgrad_compute symmetric_ar_type name"""
    )
    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        init_method: Initialiser | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        parameters_split: Split = None,
        zero_centered_gamma: bool = False,
        device: Device = None,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: GetTracker = None,
        parallel_mode: str | None = None,
        return_layernorm_output_gathered: bool = False,
    ) -> None:
        super().__init__(device, params_dtype, fuse_wgrad_accumulation, tp_group, tp_size, sequence_parallel)
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.parallel_mode, sizes = parallel_mode, (in_features, out_features)
        self.in_features, self.out_features = _shard_sizes(sizes, parallel_mode, self.tp_size)
        self._add_norm(self.in_features, eps, normalization, zero_centered_gamma)
        self._add_weights(out_features, parameters_split, forked(init_method, get_rng_state_tracker), bias)

    @ordered("inp is_first_microbatch fp8_output fp8_grad")
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Apply the norm and the linear layer.

        Args:
            inp: The input, of shape [..., in_features].
            is_first_microbatch: As in `Linear.forward`.
            fp8_output, fp8_grad: Refused unless left at the default.

        Returns:
            The output. With `return_bias` or `return_layernorm_output`, a tuple in which those follow in that
            order.

        Raises:
            UsageError: If an argument is refused.
            TensorError: If the input does not fit the weights.
        """
        x, normed = self._normed(inp, None, self._exchanges("column"))
        return _results(*self._project(x, is_first_microbatch), normed)


class LayerNormMLP(_NormFirst):
    """A norm, a linear layer, an activation and a second linear layer.

    Args:
        hidden_size: The size of the last axis of the input and of the output.
        ffn_hidden_size: The size of the activation's output.
        eps, normalization, return_layernorm_output, return_layernorm_output_gathered, zero_centered_gamma: As
            in `LayerNormLinear`.
        bias, params_dtype, device, fuse_wgrad_accumulation, tp_group, tp_size, sequence_parallel,
            get_rng_state_tracker: As in `Linear`. The ranks split `ffn_hidden_size`.
        set_parallel_mode: Whether the first layer is column-parallel and the second row-parallel. With False,
            the ranks exchange nothing.
        return_bias: Whether `forward` returns the second layer's bias and does not add it.
        init_method: A function that initialises the first weight in place.
        output_layer_init_method: The same for the second weight.
        activation: "gelu", "geglu", "qgelu", "qgeglu", "glu", "relu", "reglu", "srelu", "sreglu", "silu",
            "swiglu" or "clamped_swiglu". GELU is the tanh form.
        activation_params: For "clamped_swiglu", a dict with any of `limit`, `alpha` and `glu_linear_offset`.
        checkpoint: Whether backward recomputes the whole layer.
        seq_length, micro_batch_size, ub_overlap_ag, name, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_dgrad,
            ub_bulk_wgrad, symmetric_ar_type: Ignored.
        delay_wgrad_compute: Refused unless it is False.

    Raises:
        UsageError: If an argument is refused or unknown.
    """

    use_bias = fixed("use_bias")
    fc1_bias: Tensor
    fc2_bias: Tensor
    activation_params: Mapping[str, float] | None = None
    set_parallel_mode = False

    @ordered(
        """hidden_size ffn_hidden_size eps sequence_parallel return_bias get_rng_state_tracker tp_group
        tp_size init_method bias normalization activation activation_params output_layer_init_method
        fuse_wgrad_accumulation params_dtype return_layernorm_output return_layernorm_output_gathered
        seq_length micro_batch_size set_parallel_mode zero_centered_gamma device ub_overlap_ag name
        ub_overlap_rs ub_overlap_rs_dgrad ub_bulk_dgrad ub_bulk_wgrad delay_wgrad_compute symmetric_ar_type
        checkpoint"""
    )
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        return_bias: bool = False,
        init_method: Initialiser | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        output_layer_init_method: Initialiser | None = None,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        zero_centered_gamma: bool = False,
        device: Device = None,
        checkpoint: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: GetTracker = None,
        set_parallel_mode: bool = False,
        return_layernorm_output_gathered: bool = False,
        activation_params: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(device, params_dtype, fuse_wgrad_accumulation, tp_group, tp_size, sequence_parallel)
        check_activation(activation, activation_params)
        if self.sequence_parallel and not set_parallel_mode:
            raise UsageError("LayerNormMLP's sequence_parallel=True needs set_parallel_mode=True.")
        self.activation, self.activation_params, self.checkpoint = activation, activation_params, checkpoint
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.set_parallel_mode, self.use_bias = set_parallel_mode, bias
        width = shard_size("ffn_hidden_size", ffn_hidden_size, self.tp_size)
        inner = width * (1 + is_gated(activation))
        first, second = (
            forked(own, get_rng_state_tracker) for own in (init_method, output_layer_init_method)
        )
        self._add_norm(hidden_size, eps, normalization, zero_centered_gamma)
        self._add("fc1_weight", (inner, hidden_size), first, axis=0)
        self._add("fc1_bias", (inner,), nn.init.zeros_, bias, axis=0)
        self._add("fc2_weight", (hidden_size, width), second, axis=1)
        self._add("fc2_bias", (hidden_size,), nn.init.zeros_, bias)
        self._finish(["fc1_weight", "fc2_weight"])

    @ordered("inp is_first_microbatch")
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Apply the norm and the MLP.

        Args:
            inp: The input, of shape [..., hidden_size].
            is_first_microbatch: As in `Linear.forward`.

        Returns:
            The output. With `return_bias` or `return_layernorm_output`, a tuple in which those follow in that
            order.

        Raises:
            TensorError: If the input does not fit the weights.
        """
        self._start_microbatch(is_first_microbatch)
        if self.checkpoint:
            return recomputed(self._run, inp, is_first_microbatch, use_reentrant=False)
        return self._run(inp, is_first_microbatch)

    def _run(self, inp: Tensor, is_first: bool | None) -> Any:
        exchanges = self.tp_size > 1 and self.set_parallel_mode
        x, normed = self._normed(inp, 0, exchanges)
        x = self._gemm(x, 0, self.fc1_bias, is_first)
        if self.activation in FUSED:
            x = activate(x, None, None, FUSED[self.activation], self._consumers(False, 1))
        else:
            x = unfused(x, self.activation, self.activation_params)
        bias = None if self.return_bias else self.fc2_bias
        y = self._gemm(x, 1, None if exchanges else bias, is_first)
        if exchanges:
            y = self._from_rows(y, bias)
        return _results(y, self.fc2_bias.to(y.dtype) if self.return_bias else None, normed)


class _Stack(torch.autograd.Function):
    """Stacks weights once for all the micro-batches that reuse their casts."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        return reused("stack", weights, NO_STATE, lambda: torch.stack(weights)).detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, ...]:
        return g.unbind()


class GroupedLinear(GemmModule):
    """Several linear layers of one shape, each for its own rows of the input, as in a mixture of experts.

    Each group has its own parameters, `weight0`, `bias0` and so on. Each pass stacks the weights for one
    grouped GEMM.

    Args:
        num_gemms: The number of groups.
        in_features, out_features, init_method, bias, return_bias, params_dtype, device,
            fuse_wgrad_accumulation, get_rng_state_tracker, rng_tracker_name: As in `Linear`.
        tp_group, tp_size, parallel_mode, sequence_parallel: They set the weights' shapes as in `Linear`, but
            the caller does the communication. A layer of several ranks has no bias.
        ub_overlap_rs, ub_overlap_ag, ub_name, name, use_grouped_tensor: Ignored.
        save_original_input, delay_wgrad_compute, single_grouped_weight, single_grouped_bias: Refused unless
            left at the default.

    Raises:
        UsageError: If an argument is refused or unknown, or `num_gemms` is not a positive integer.
    """

    use_bias = fixed("use_bias")

    @ordered(
        """num_gemms in_features out_features sequence_parallel fuse_wgrad_accumulation tp_group tp_size
        get_rng_state_tracker rng_tracker_name init_method bias return_bias params_dtype parallel_mode device
        ub_overlap_rs ub_overlap_ag ub_name delay_wgrad_compute save_original_input single_grouped_weight
        single_grouped_bias name use_grouped_tensor"""
    )
    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        init_method: Initialiser | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        save_original_input: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: GetTracker = None,
        parallel_mode: str | None = None,
        rng_tracker_name: str | None = None,
    ) -> None:
        super().__init__(device, params_dtype, fuse_wgrad_accumulation, tp_group, tp_size, sequence_parallel)
        require_integer("num_gemms", num_gemms, 1, 2**31 - 1)
        if save_original_input:
            raise UsageError(
                "octavo.te's GroupedLinear does not support save_original_input=True; leave it out."
            )
        if bias and self.tp_size > 1:
            raise UsageError(
                "GroupedLinear cannot add a bias before the caller's sum over ranks; pass bias=False."
            )
        self.num_gemms, initialiser = num_gemms, forked(init_method, get_rng_state_tracker, rng_tracker_name)
        self.parallel_mode, sizes = parallel_mode, (in_features, out_features)
        self.in_features, self.out_features = _shard_sizes(sizes, parallel_mode, self.tp_size)
        self.use_bias, self.apply_bias, self.return_bias = bias, bias and not return_bias, return_bias
        for group in range(num_gemms):
            self._add(
                f"weight{group}",
                (self.out_features, self.in_features),
                initialiser,
                axis=int(parallel_mode == "row"),
            )
            self._add(f"bias{group}", (self.out_features,), nn.init.zeros_, bias)
        self._finish(["weight0"])

    @ordered("inp m_splits is_first_microbatch out dgrad_out")
    def forward(
        self, inp: Tensor, m_splits: Sequence[int] | Tensor, is_first_microbatch: bool | None = None
    ) -> Any:
        """Apply each group's layer to its rows.

        Args:
            inp: The input, of shape [..., in_features], with its rows sorted by group.
            m_splits: The number of rows in each group.
            is_first_microbatch: As in `Linear.forward`.
            out, dgrad_out: Refused unless left at the default.

        Returns:
            The output of shape [..., out_features], or (output, list of biases) with `return_bias`.

        Raises:
            OctavoError: If an argument is refused, or `m_splits` does not fit the groups and the rows.
        """
        self._start_microbatch(is_first_microbatch)
        weights = [getattr(self, f"weight{group}") for group in range(self.num_gemms)]
        biases = [getattr(self, f"bias{group}") for group in range(self.num_gemms)]
        rows, bias = inp.flatten(0, -2), torch.stack(biases) if self.apply_bias else None
        if not self._has_children() and self._follow_region():
            scaling = self._scaling_for(weights[0])
            stack = self._stacked([self._for_gemm(own, None, is_first_microbatch) for own in weights])
            y = grouped_linear(rows, stack, bias, m_splits, scaling, self.training)
        else:
            sizes = m_splits.tolist() if isinstance(m_splits, Tensor) else list(m_splits)
            if len(sizes) != self.num_gemms:
                raise UsageError(
                    f"m_splits must have {self.num_gemms} entries, one for each group, not {len(sizes)}."
                )
            require_sizes(sizes, len(rows))
            added = biases if self.apply_bias else [None] * self.num_gemms
            groups = enumerate(zip(rows.split(sizes), added, strict=True))
            y = torch.cat([self._apply_group(group, *own, is_first_microbatch) for group, own in groups])
        y = y.view(*inp.shape[:-1], self.out_features)
        return (y, [own.to(y.dtype) for own in biases]) if self.return_bias else y

    def _stacked(self, weights: list[Tensor]) -> Tensor:
        if self._kept_casts is None or torch.compiler.is_compiling():
            return torch.stack(weights)
        self._kept_casts.keep(stack := _Stack.apply(*weights))
        return stack

    def _apply_group(self, group: int, rows: Tensor, bias: Tensor | None, is_first: bool | None) -> Tensor:
        if (child := self._child(f"weight{group}")) is not None:
            return biased(child(rows), bias)
        return self._plain_gemm(rows, getattr(self, f"weight{group}"), bias, is_first)
