"""What the trainer needs from a model and its tokenizer, known before any weight is allocated."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import nn

CPU = torch.device("cpu")


class Source(Protocol):
    vocabulary: int
    default_lr: float
    max_seq_len: int | None
    validation_tokens: int
    sample_tokens: int
    # Attention heads, over all layers, with dropout. On a CPU each keeps its whole matrix of scores.
    heads_with_dropout: int
    # Whether the model computes a loss from labels, which `fuse_loss` can then take over.
    takes_labels: bool

    def encode(self, text: str) -> np.ndarray: ...

    def document_end(self, last_piece: str) -> np.ndarray:
        """The tokens that close a document which ends in `last_piece`."""

    def decode(self, tokens: list[int]) -> str: ...

    def outline(self) -> nn.Module:
        """The model on the meta device: shapes without memory."""

    def build(self, dtype: torch.dtype = torch.float32, device: torch.device = CPU) -> nn.Module:
        """The model with its first weights, which go to `device` a few at a time."""

    def empty(self, dtype: torch.dtype) -> nn.Module:
        """The model to shard: its parameters are on the meta device, and its buffers are real."""

    def first_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The entries of `build`'s state dict, on the CPU, without a copy of the whole model."""

    def logits(self, model: nn.Module, tokens: torch.Tensor) -> torch.Tensor: ...

    def fused_loss(self, model: nn.Module, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The mean cross-entropy of a model in training mode, without its whole logits."""

    def without_waits(self) -> AbstractContextManager[None]:
        """Inside it, the model's forward pass skips the checks that would wait for the device."""

    def export(self, model: nn.Module, folder: Path) -> None:
        """Create `folder` with the trained weights, in the layout that this kind of model is loaded from."""
