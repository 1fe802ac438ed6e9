"""PyTorch's encoder has fused paths for evaluation that would pass its converted layers by."""

from torch import nn

from octavo.nn.layer import RecipeLayer

# The attribute that, when false, closes each class's path and changes nothing else.
_SWITCHES = {
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    nn.TransformerEncoder: "use_nested_tensor",
}
_ORIGINAL = "_octavo_fast_path"


def settle_fast_paths(model: nn.Module) -> None:
    """Close those around converted layers, and open the others again."""
    for module in model.modules():
        for cls, switch in _SWITCHES.items():
            attributes = vars(module)
            if not isinstance(module, cls) or switch not in attributes:
                continue
            if any(isinstance(inner, RecipeLayer) for inner in module.modules()):
                attributes.setdefault(_ORIGINAL, attributes[switch])
                attributes[switch] = False
            elif _ORIGINAL in attributes:
                attributes[switch] = attributes.pop(_ORIGINAL)
