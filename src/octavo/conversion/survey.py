"""Finds the layers of a model that have weight matrices, and what each one is for."""

from dataclasses import dataclass

from torch import Tensor, nn

from octavo.conversion.adapters import Adapter, OptionalConvolution, adapter_for
from octavo.nn.inference.packed import PackedLayer
from octavo.nn.inference.packed_weight import PackedWeight
from octavo.nn.layer import RecipeLayer
from octavo.nn.module_names import named_modules, without_peft_wrapper

NOT_REQUESTED = "it needs convert(..., all_convolutions=True)"
_HEAD_NAMES = ("lm_head", "embed_out", "output_head", "classifier", "score", "qa_outputs")
_TOP_LEVEL_HEAD_NAMES = ("head", "output")
_ADAPTER_NAMES = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
_MATRIX_CLASSES = (nn.Linear, nn.Bilinear, nn.RNNBase, nn.RNNCellBase, nn.modules.conv._ConvNd)


@dataclass(frozen=True)
class LayerInfo:
    """What `survey` found out about one module that owns weight matrices."""

    names: list[str]  # a shared module has several
    module: nn.Module
    weights: list[Tensor]
    role: str | None  # such as "output head"; these layers stay in full precision unless named
    adapter: Adapter | None
    obstacle: str | None  # why it cannot be converted
    parent: nn.Module | None

    @property
    def name(self) -> str:
        return self.names[0]


def survey(model: nn.Module, all_convolutions: bool = False) -> list[LayerInfo]:
    """Return a `LayerInfo` for each module that owns weight matrices, in the model's order.

    Without `all_convolutions`, a plain 3-D or transposed convolution has the obstacle `NOT_REQUESTED`.
    """
    by_name, paths = dict(named_modules(model)), names_by_module(model)
    heads = {id(_declared_head(module)) for module in paths}
    layers = []
    for module, names in paths.items():
        adapter = adapter_for(module)
        weights = _adapted_weights(module, adapter) or _matrix_weights(module)
        if (
            not weights
            or isinstance(module, PackedLayer | PackedWeight)
            or "parametrizations" in names[0].split(".")
        ):
            continue
        name = without_peft_wrapper(names[0])
        is_head = id(module) in heads or id(by_name.get(name)) in heads
        role = "output head" if is_head else _role(name, module, _parent(name, by_name))
        parent = _parent(names[0], by_name)
        obstacle = _obstacle(module, adapter, parent)
        if isinstance(adapter, OptionalConvolution) and not (
            all_convolutions or isinstance(module, RecipeLayer)
        ):
            obstacle = obstacle or NOT_REQUESTED
        layers.append(LayerInfo(names, module, weights, role, adapter, obstacle, parent))
    return layers


def names_by_module(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Map each module to all its names in the model."""
    paths: dict[nn.Module, list[str]] = {}
    for name, module in named_modules(model):
        paths.setdefault(module, []).append(name)
    return paths


def role_of(name: str, by_name: dict[str, nn.Module]) -> str | None:
    """Return the role of a module that `survey` does not list, such as a packed layer."""
    name = without_peft_wrapper(name)
    return _role(name, by_name[name], _parent(name, by_name))


def _parent(name: str, by_name: dict[str, nn.Module]) -> nn.Module | None:
    return by_name.get(name.rpartition(".")[0]) if name else None


def _adapted_weights(module: nn.Module, adapter: Adapter | None) -> list[Tensor]:
    """Return the weights that `adapter` would quantise, or [] unless all of them are parameters."""
    names = dict.fromkeys(adapter.mixin._linear_maps(module).values()) if adapter else {}
    weights = [weight for name in names if (weight := module._parameters.get(name)) is not None]
    return list(weights) if len(weights) == len(names) else []


def _matrix_weights(module: nn.Module) -> list[Tensor]:
    """Return the parameters that look like operands of a GEMM, for a module that no adapter handles."""
    own = list(module.parameters(recurse=False))
    if "parametrizations" in module._modules:
        own += module.get_submodule("parametrizations").parameters()
    if not isinstance(module, _MATRIX_CLASSES):  # class tokens and position tables are added, not multiplied
        own = [weight for weight in own if nn.parameter.is_lazy(weight) or weight.shape[:1] != (1,)]
    return [weight for weight in own if nn.parameter.is_lazy(weight) or weight.ndim >= 2]


def _declared_head(module: nn.Module) -> object:
    """Return what a transformers model calls its output head, or None."""
    getter = getattr(type(module), "get_output_embeddings", None)
    try:
        return getter(module) if getter else None
    except (NotImplementedError, AttributeError):  # a model that inherits the method but has no head
        return None


def _role(name: str, module: nn.Module, parent: nn.Module | None) -> str | None:
    """Return the layer's role if it is one that stays in full precision by default, and otherwise None."""
    parts = name.split(".")
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "embedding"
    if any(part in _ADAPTER_NAMES for part in parts):
        return "LoRA adapter"
    # Deeper in a model, `head` and `output` name ordinary layers.
    if parts[-1] in _HEAD_NAMES or name in _TOP_LEVEL_HEAD_NAMES:
        return "expert router" if "router" in parts else "output head"
    if (
        "router" in parts
        or parts[-1] == "shared_expert_gate"
        or parts[-2:] == ["gate", "wg"]
        or (parts[-1] == "gate" and hasattr(parent, "experts"))
    ):
        return "expert router"
    return None


def _obstacle(module: nn.Module, adapter: Adapter | None, parent: nn.Module | None) -> str | None:
    """Return why the module cannot be converted, or None if it can."""
    if adapter is None:
        return f"Octavo has no adapter for {type(module).__name__}"
    if isinstance(parent, nn.MultiheadAttention) and (outer := adapter_for(parent)) and outer.refusal(parent):
        return "MultiheadAttention reads its weight without calling it"
    return adapter.refusal(module)
