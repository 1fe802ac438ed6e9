"""Turns off the fast paths of PyTorch's `TransformerEncoder`, which would bypass converted layers."""

from torch import nn

from octavo.nn.layer import RecipeLayer

# For each class, the attribute that turns its fast path off when false, and changes nothing else.
_SWITCHES = {
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    nn.TransformerEncoder: "use_nested_tensor",
}
_ORIGINAL = "_octavo_fast_path"


def settle_fast_paths(model: nn.Module) -> None:
    """Turn off the fast paths of encoders that hold converted layers, and restore those of the others."""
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
