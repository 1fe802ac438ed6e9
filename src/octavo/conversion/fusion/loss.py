"""Fuses the output head and loss of transformers' causal models, so that training never holds all logits."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from octavo.conversion.fusion.dependencies import Dependencies
from octavo.conversion.fusion.module import CannotFuse, FusedModule, Fusion, probe_clone, stock_class
from octavo.conversion.fusion.probe import agree, random_values
from octavo.nn.fused.head_loss import Loss, layer_loss, recomputed_loss

_PROBE_WIDTH = 2


class LossConfig(NamedTuple):
    """What the probe of a causal model established."""

    head: str  # the name of the output head
    arguments: tuple[str, ...]  # those of `forward`, in order
    output: type  # the dataclass that `forward` returns
    fields: tuple[str, ...]
    loss_function: object = None  # unused, but released pickles have a value in this position
    own_arguments: tuple[str, ...] = ()  # those that the model does not pass on to its body


Found = LossConfig  # released pickles use this name


class LossForward(FusedModule):
    """The mixin for a causal model. A training pass with labels returns the loss and no logits."""

    kind = "head and loss"

    config: Any
    base_model: Any

    @staticmethod
    def examine(module: Any, before: Any) -> tuple[LossConfig, None]:
        return _probe(module), None

    @staticmethod
    def dependencies(module: Any) -> Dependencies:
        # The fused loss reads these whether the model's own code does or not.
        also = ("final_logit_softcapping", "output_router_logits")
        return Dependencies(module, stock_class(module), called=module._modules, also=also)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the base model and the fused loss, or the model's own code for a call that needs logits."""
        names = self._fusion.config.arguments
        if not self.training or (dict(zip(names, args, strict=False)) | kwargs).get("labels") is None:
            return self._stock_class.forward(self, *args, **kwargs)
        fusion = self.fusion_for(None)
        head, names, output, fields, _, own_arguments = self._fusion.config
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(given) < len(args) + len(kwargs) or given.get("labels") is None:
            return self._stock_class.forward(self, *args, **kwargs)
        labels, keep = given.pop("labels"), given.pop("logits_to_keep", 0)
        special = not (isinstance(keep, int) and keep == 0) or _has_router_loss(self.config, given)
        if fusion is None or special or any(given.get(name) is not None for name in own_arguments):
            warnings.warn(
                "With logits_to_keep, an argument of the model's own, a router loss, a new loss_function or "
                "another change to how the loss is computed, fuse_loss keeps the logits.",
                stacklevel=1,
            )
            return self._stock_class.forward(self, *args, **kwargs)
        as_object = given.pop("return_dict", None)
        body = self.base_model(**given, return_dict=True)
        passed_on = {name: getattr(body, name, None) for name in fields}
        loss = _causal_loss(getattr(self, head), body.last_hidden_state, labels, self.config, given)
        result = output(**passed_on | {"loss": loss, "logits": None})
        return result if (self.config.return_dict if as_object is None else as_object) else result.to_tuple()


def _has_router_loss(config: Any, given: dict[str, Any]) -> bool:
    """Whether a mixture of experts adds its routers' auxiliary loss in this call."""
    asked = given.get("output_router_logits")
    return bool(getattr(config, "output_router_logits", False) if asked is None else asked)


def _causal_loss(head: Any, x: Tensor, labels: Tensor, config: Any, given: dict[str, Any]) -> Tensor:
    """Compute transformers' next-token loss from the hidden states `x`, a chunk of tokens at a time."""
    ignored = given.get("ignore_index", -100)
    count = given.get("num_items_in_batch")
    target = given.get("shift_labels")
    if target is None:
        target = F.pad(labels, (0, 1), value=ignored)[..., 1:]
    loss = Loss("mean" if count is None else "sum", ignored)
    cap = getattr(config, "final_logit_softcapping", None)
    target = target.to(x.device).reshape(x.shape[:-1])
    total = layer_loss(head, x, target, loss) if cap is None else None
    if total is None:

        def logits(rows: Tensor) -> Tensor:
            return (head(rows) if cap is None else (head(rows) / cap).tanh() * cap).to(x.device)

        total = recomputed_loss(logits, config.vocab_size, x, target, loss)
    return total if count is None else total / (count.to(x.device) if isinstance(count, Tensor) else count)


def is_causal_model(module: nn.Module) -> bool:
    """Whether `module` is one of transformers' causal language models, going by its class's name."""
    named = any(cls.__name__.endswith(("ForCausalLM", "LMHeadModel")) for cls in stock_class(module).__mro__)
    return named and hasattr(stock_class(module), "base_model_prefix")


class _Body(nn.Module):
    """Replaces the base model in a probe. It records its arguments and returns its input embeddings."""

    def forward(self, *args: object, **kwargs: Any) -> "_Output":
        self.positional, self.keywords = len(args), tuple(kwargs)
        return _Output([kwargs["inputs_embeds"]])


class _Output(list[Tensor]):
    """Mimics a base model's output, in which all fields but the hidden states are None."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def _probe(model: Any) -> LossConfig:
    """Check that the model's loss is the cross-entropy of its head's output, or raise `CannotFuse`."""
    head = model.get_output_embeddings()
    name = next((name for name, child in model.named_children() if child is head), None)
    if name is None or model.base_model is model:
        raise CannotFuse("it is not a base model with one linear head")
    if _has_router_loss(model.config, {}):
        raise CannotFuse("its loss includes the routers' auxiliary loss")
    parameters = list(inspect.signature(stock_class(model).forward).parameters.values())[1:]
    names = tuple(own.name for own in parameters if own.kind is own.POSITIONAL_OR_KEYWORD)
    body = _Body()
    try:
        classes = model.config.vocab_size
        small_head = nn.Linear(_PROBE_WIDTH, classes, dtype=torch.float64)
        x = random_values(1, 5, _PROBE_WIDTH) * 20
        labels = torch.tensor([[1, classes - 1, -100, 0, classes // 2]])
        stock = probe_clone(model)
        stock._modules.update({model.base_model_prefix: body, name: small_head})
        output = type(stock(inputs_embeds=x, labels=labels, return_dict=True))
        passed = {*names[: body.positional], *body.keywords, "labels", "logits_to_keep", "return_dict"}
        fields = tuple(field.name for field in dataclasses.fields(output))
        own_arguments = tuple(own for own in names if own not in passed)
        config = LossConfig(name, names, output, fields, None, own_arguments)
    except Exception as error:
        raise CannotFuse(f"its forward pass cannot be probed ({type(error).__name__})") from error

    def loss_of(clone: nn.Module) -> Callable[[Tensor], Tensor]:
        return lambda x: clone(inputs_embeds=x, labels=labels)[0]

    if not agree(loss_of(stock), loss_of(probe_clone(stock, LossForward, Fusion(config))), x):
        raise CannotFuse("on a probe its loss is not the cross-entropy of its head's output")
    return config
