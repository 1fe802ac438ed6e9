"""Splits a model into the blocks that are timed, and tells which of them are alike."""

from collections.abc import Collection, Iterator, Mapping

from torch import nn

from octavo.core.recipe import Recipe

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(
    model: nn.Module, layers: Collection[nn.Module], ran: Collection[nn.Module]
) -> list[nn.Module]:
    """Return the blocks to time, such as a model's decoder layers.

    A block is an outermost member of a `ModuleList`, `ModuleDict` or `Sequential` that holds some of
    `layers`. A layer outside all such members is a block by itself. Only modules in `ran` count.
    """

    def holds_layers(module: nn.Module) -> bool:
        return any(inner in layers for inner in module.modules())

    def repeated(members: list[nn.Module]) -> list[nn.Module]:
        kinds = [type(member) for member in members]
        return [member for member in members if kinds.count(type(member)) > 1]

    def holds_repeats(module: nn.Module) -> bool:
        lists = (inner for inner in module.modules() if isinstance(inner, _LISTS))
        return any(repeated(list(filter(holds_layers, inner.children()))) for inner in lists)

    def search(module: nn.Module) -> Iterator[nn.Module]:
        if module in layers and module in ran:
            yield module
            return
        members = list(filter(holds_layers, module.children()))
        alike = repeated(members)
        for member in members:
            # A single encoder in a Sequential is not a block. The layers that repeat inside it are.
            is_listed = isinstance(module, _LISTS) and member in ran
            if is_listed and (member in alike or not holds_repeats(member)):
                yield member
            else:
                yield from search(member)

    return list(dict.fromkeys(search(model)))


def structure(block: nn.Module, recipes: Mapping[nn.Module, Recipe]) -> object:
    """Return a key that is equal for blocks that do the same work on inputs of the same shapes."""
    modules = tuple(
        (name, type(module), module.training, module.extra_repr(), recipes.get(module))
        for name, module in block.named_modules()
    )
    weights = tuple(
        (name, tuple(weight.shape), weight.dtype, weight.device, weight.requires_grad)
        for name, weight in block.named_parameters()
    )
    return modules, weights
