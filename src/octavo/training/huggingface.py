"""A Hugging Face causal language model as a `Source`: safetensors only, and no code from the model."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from octavo.core.errors import OctavoError, UsageError, reason
from octavo.serving.hub import quietly


class HuggingFace:
    default_lr = 5e-5
    validation_tokens = 2**13
    sample_tokens = 32
    takes_labels = True

    def __init__(self, name: str) -> None:
        self.name = name
        self.library = _import_transformers(name)
        with self._loading():
            self.config = self.library.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._require_trainable()
            self.tokenizer = self.library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            text = self.config.get_text_config()
            self.vocabulary: int = text.vocab_size
        # Without tokenizer files, transformers makes an empty tokenizer rather than fail.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise UsageError(f"{name} has no tokenizer; save one there with tokenizer.save_pretrained().")
        self.max_seq_len: int | None = getattr(text, "max_position_embeddings", None)
        dropout = any(getattr(text, option, 0) for option in ("attention_dropout", "attn_pdrop"))
        heads = getattr(text, "num_attention_heads", 0) * getattr(text, "num_hidden_layers", 0)
        self.heads_with_dropout: int = heads if dropout else 0

    def encode(self, text: str) -> np.ndarray:
        return self._in_vocabulary(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def document_end(self, last_piece: str) -> np.ndarray:
        end = self.tokenizer.eos_token_id
        return self.encode("\n") if end is None else self._in_vocabulary([end])

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens)

    def outline(self) -> nn.Module:
        with self._loading(), torch.device("meta"):
            config = copy.deepcopy(self.config)
            return self.library.AutoModelForCausalLM.from_config(config, trust_remote_code=False)

    def build(self, dtype: torch.dtype | str = torch.float32) -> nn.Module:
        with self._loading():
            self._require_safetensors()
            model, report = self.library.AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
            if missing := sorted(report["missing_keys"]):
                raise UsageError(
                    f"{self.name} lacks {len(missing)} of a causal language model's weights, such as "
                    f"{missing[0]}; give a model that was saved with its head."
                )
            self._require_causal(model)
        return model

    def logits(self, model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
        return model(input_ids=tokens, use_cache=False).logits

    def export(self, model: Any, folder: Path) -> None:
        with quietly():
            model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    def _in_vocabulary(self, ids: list[int]) -> np.ndarray:
        if ids and max(ids) >= self.vocabulary:
            raise UsageError(
                f"The tokenizer of {self.name} gives token {max(ids)}, but the model has only "
                f"{self.vocabulary}; save the model with its own tokenizer."
            )
        return np.array(ids, np.int64)

    def _require_trainable(self) -> None:
        if (
            type(self.config) not in self.library.MODEL_FOR_CAUSAL_LM_MAPPING
            or self.config.is_encoder_decoder
        ):
            raise self._not_causal()
        if getattr(self.config, "quantization_config", None):
            raise UsageError(f"{self.name} is already quantised; train from its full-precision original.")

    def _require_safetensors(self) -> None:
        """`use_safetensors` is not enough: the configuration or an index may still point to a pickle."""
        named = getattr(self.config, "transformers_weights", None)
        candidates = [named] if named else ["model.safetensors", "model.safetensors.index.json"]
        paths = (self._fetch(name) for name in candidates if name.endswith((".safetensors", ".index.json")))
        path = next(filter(None, paths), "")
        files = (
            json.loads(Path(path).read_bytes())["weight_map"].values() if path.endswith(".json") else [path]
        )
        if not all(file.endswith(".safetensors") for file in files):
            raise UsageError(
                f"{self.name} has no safetensors weights, and Octavo never unpickles; "
                "save the model again with save_pretrained()."
            )

    def _fetch(self, file: str) -> str | None:
        return self.library.utils.cached_file(self.name, file, _raise_exceptions_for_missing_entries=False)

    @torch.no_grad()
    def _require_causal(self, model: nn.Module) -> None:
        """BERT and its kin load as causal models too, and would then read the answer."""
        last = self.vocabulary - 1
        one, other = (self.logits(model, torch.tensor([[last // 2, end]]))[0, 0] for end in (last // 3, last))
        if (one - other).abs().max() > 1e-3 * one.abs().max():
            raise self._not_causal()

    def _not_causal(self) -> UsageError:
        return UsageError(
            f"{self.name} is a {self.config.model_type} model, "
            "not a causal language model such as Llama or Qwen."
        )

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            with quietly():
                yield
        except (OctavoError, MemoryError):
            raise
        except Exception as error:  # transformers and the libraries under it share no base error
            raise UsageError(
                f"Cannot load the model {self.name}: {reason(error)}. --model takes a built-in size, or a "
                "Hugging Face name or folder with safetensors weights, a tokenizer and no code of its own."
            ) from error


def _import_transformers(name: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise UsageError(
            f"{name} is not a built-in size, and Hugging Face models need transformers: "
            'run pip install ".[hf]" in a clone of Octavo.'
        ) from error
    return transformers
