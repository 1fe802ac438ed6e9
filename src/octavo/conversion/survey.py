"""Finds a model's matrix weights, and what each one is for."""

from dataclasses import dataclass

from torch import Tensor, nn

from octavo.conversion.adapters import Adapter, adapter_for
from octavo.nn.state import named_modules

_HEAD_NAMES = ("lm_head", "embed_out", "output_head", "classifier", "score", "qa_outputs")
_TOP_LEVEL_HEAD_NAMES = ("head", "output")
_ADAPTER_NAMES = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
_MATRIX_CLASSES = (nn.Linear, nn.Bilinear, nn.RNNBase, nn.RNNCellBase, nn.modules.conv._ConvNd)


@dataclass(frozen=True)
class Site:
    """A module that owns matrix weights."""

    names: list[str]  # a shared module has several
    module: nn.Module
    weights: list[Tensor]
    role: str | None  # set for the layers that stay in full precision unless they are named
    adapter: Adapter | None
    obstacle: str | None  # why it cannot be converted

    @property
    def name(self) -> str:
        return self.names[0]


def survey(model: nn.Module) -> list[Site]:
    modules = named_modules(model)
    by_name = dict(modules)
    paths: dict[nn.Module, list[str]] = {}
    for name, module in modules:
        paths.setdefault(module, []).append(name)
    heads = {id(_declared_head(module)) for module in paths}
    sites = []
    for module, names in paths.items():
        weights = _matrix_weights(module)
        if not weights or "parametrizations" in names[0].split("."):
            continue
        parent = by_name.get(names[0].rpartition(".")[0]) if names[0] else None
        role = "output head" if id(module) in heads else _role(names[0], module, parent)
        adapter = adapter_for(module)
        obstacle = _bypass(parent) or adapter.refusal(module) if adapter else _unsupported(module)
        sites.append(Site(names, module, weights, role, adapter, obstacle))
    return sites


def _matrix_weights(module: nn.Module) -> list[Tensor]:
    own = list(module.parameters(recurse=False))
    if "parametrizations" in module._modules:
        own += module.get_submodule("parametrizations").parameters()
    if not isinstance(module, _MATRIX_CLASSES):  # class tokens and position tables are added, not multiplied
        own = [weight for weight in own if nn.parameter.is_lazy(weight) or weight.shape[:1] != (1,)]
    return [weight for weight in own if nn.parameter.is_lazy(weight) or weight.ndim >= 2]


def _declared_head(module: nn.Module) -> object:
    getter = getattr(type(module), "get_output_embeddings", None)
    try:
        return getter(module) if getter else None
    except (NotImplementedError, AttributeError):  # a model that inherits the method but has no head
        return None


def _role(name: str, module: nn.Module, parent: nn.Module | None) -> str | None:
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
        or (parts[-1] == "gate" and hasattr(parent, "experts"))
    ):
        return "expert router"
    return None


def _unsupported(module: nn.Module) -> str:
    return f"Octavo has no adapter for {type(module).__name__}"


def _bypass(parent: nn.Module | None) -> str | None:
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads its weight without calling it"
    return None
