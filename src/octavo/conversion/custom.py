"""Lets a user teach `convert` a new kind of layer."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from octavo.conversion.adapters import ADAPTERS, Adapter, qualified_name
from octavo.core.errors import UsageError
from octavo.nn.autograd import linear
from octavo.nn.layer import RecipeLayer


class LayerAdapter(RecipeLayer):
    """The base class of an adapter that makes `convert` handle a layer of your own.

    Subclass it, and write the layer's `forward` again with `self.linear` for each GEMM. Defining the subclass
    registers it for the whole process. `convert` then mixes it into each layer of that class, so `self` is
    the layer itself. The arguments are class keywords, as in `class MyAdapter(LayerAdapter, converts=MyLayer,
    weights=["kernel"])`.

    Args:
        converts: The layer's class, or its qualified name, such as "package.module.MyLayer".
        weights: The names of the parameters that `forward` multiplies by. The default is `["weight"]`.

    Raises:
        UsageError: When the subclass is defined, if an argument is invalid or it has no `forward`.
    """

    _weight_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(
        cls,
        converts: type[nn.Module] | str | None = None,
        weights: Sequence[str] = ("weight",),
        **kwargs: Any,
    ) -> None:
        super().__init_subclass__(**kwargs)
        if converts is None and hasattr(cls, "_weight_names"):  # `convert` is making a layer's class
            return
        is_class = isinstance(converts, type) and issubclass(converts, nn.Module)
        if not (is_class or (isinstance(converts, str) and "." in converts)):
            raise UsageError(
                f"{cls.__name__} needs converts=, a subclass of nn.Module or its name with the module that "
                f"defines it; got {converts!r}."
            )
        names = tuple(weights) if isinstance(weights, list | tuple) else ()
        if not names or not all(isinstance(name, str) and name.isidentifier() for name in names):
            raise UsageError(
                f"weights must list the layer's own parameters, like ['kernel']; got {weights!r}."
            )
        if cls.forward is nn.Module.forward:
            raise UsageError(f"{cls.__name__} needs a forward that calls self.linear.")
        cls._weight_names = tuple(dict.fromkeys(names))
        ADAPTERS.append(
            Adapter(qualified_name(converts) if isinstance(converts, type) else str(converts), cls)
        )

    @classmethod
    def _linear_maps(cls, layer: nn.Module) -> dict[str, str]:
        return {name: name for name in cls._weight_names}

    def linear(self, name: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute `F.linear(x, weight, bias)` under the layer's recipe.

        Args:
            name: The entry of `weights` that this GEMM uses. Each entry has its own scaling state.
            x: The input, of shape [..., in_features].
            weight: That parameter, or a view of it, of shape [out_features, in_features].
            bias: An optional bias, of shape [out_features].

        Returns:
            The output, of shape [..., out_features].

        Raises:
            UsageError: If `name` is not among the adapter's `weights`.
            TensorError: If the tensors' shapes, dtypes or devices do not fit together.
        """
        if name not in self._weight_names:
            raise UsageError(
                f"{name!r} is not among the adapter's weights {self._weight_names}; add it there."
            )
        scaling = self._scaling_for(getattr(self, name), self._weight_names.index(name))
        return linear(x, weight, bias, scaling, self.training)
