"""A recipe: how to cast the six operands of a layer's three products."""

import json
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any

import torch

from octavo.core.cast import Cast, Delayed
from octavo.core.errors import OctavoError, UsageError, require_choice, require_flag

JSON_VERSION = 1
PRODUCTS = ("forward", "grad_input", "grad_weight")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Product:
    """The casts of one product's operands; None leaves an operand unquantised.

    `rotate` applies a 16-point Hadamard rotation to both operands along the summed axis.
    `fast_accumulate` lets tensor cores add in reduced precision.
    """

    lhs: Cast | None = None
    rhs: Cast | None = None
    _: KW_ONLY
    rotate: bool = False
    fast_accumulate: bool = False

    def __post_init__(self) -> None:
        for side in (self.lhs, self.rhs):
            if side is not None and not isinstance(side, Cast):
                raise UsageError(f"A Product's operand is an octavo.Cast or None, not {side!r}.")
        require_flag("rotate", self.rotate)
        require_flag("fast_accumulate", self.fast_accumulate)

    def __str__(self) -> str:
        return f"{self.lhs or 'plain'} by {self.rhs or 'plain'}"


@dataclass(frozen=True)
class Recipe:
    """`forward` is x·wᵀ, `grad_input` is g·w and `grad_weight` is gᵀ·x, each written lhs·rhs.

    `dtype` is the type of unquantised operands; None means the type that the layer computes in.
    `name` is only a label.
    """

    forward: Product = Product()
    grad_input: Product = Product()
    grad_weight: Product = Product()
    dtype: torch.dtype | None = None
    _: KW_ONLY
    name: str = field(default="custom", compare=False)

    def __post_init__(self) -> None:
        for role, product in zip(PRODUCTS, self.products, strict=True):
            if not isinstance(product, Product):
                raise UsageError(
                    f"{role} must be an octavo.Product, not {product!r}; Product() is full precision."
                )
        if isinstance(self.dtype, str):
            require_choice("dtype", self.dtype, DTYPES)
            object.__setattr__(self, "dtype", DTYPES[self.dtype])
        if self.dtype is not None and self.dtype not in DTYPES.values():
            raise UsageError(f"A recipe's dtype is None or torch.{', '.join(DTYPES)}; got {self.dtype!r}.")
        if not isinstance(self.name, str):
            raise UsageError(f"A recipe's name must be text, not {self.name!r}.")

    def __str__(self) -> str:
        return self.name

    @property
    def products(self) -> tuple[Product, Product, Product]:
        return self.forward, self.grad_input, self.grad_weight

    def to_json(self) -> str:
        """Every field spelled out, so that the text means the same in any later release."""
        products = {role: asdict(product) for role, product in zip(PRODUCTS, self.products, strict=True)}
        dtype = None if self.dtype is None else DTYPE_NAMES[self.dtype]
        return json.dumps({"version": JSON_VERSION, "name": self.name, "dtype": dtype, **products})

    @classmethod
    def from_json(cls, text: str) -> "Recipe":
        try:
            fields = json.loads(text)
            version = fields.pop("version")
            if version != JSON_VERSION:
                raise UsageError(
                    f"This recipe has format version {version!r} and this Octavo reads {JSON_VERSION}; "
                    "upgrade Octavo."
                )
            products = [_read_product(**fields.pop(role)) for role in PRODUCTS]
            return cls(products[0], products[1], products[2], **fields)
        except OctavoError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise UsageError(f"This is not a recipe as Recipe.to_json() writes it: {error!r}.") from error


def _read_product(lhs: dict[str, Any] | None, rhs: dict[str, Any] | None, **options: bool) -> Product:
    return Product(_read_cast(lhs), _read_cast(rhs), **options)


def _read_cast(fields: dict[str, Any] | None) -> Cast | None:
    if fields is None:
        return None
    delayed = fields.pop("delayed", None)
    return Cast(**fields, delayed=None if delayed is None else Delayed(**delayed))
