"""Generates text token by token, and passes it on as it arrives."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import UsageError

_UNFINISHED = "\ufffd"  # what half of a character decodes to


@dataclass(frozen=True)
class Generated:
    """The new text and its timings. `tokens_per_second` leaves out the prompt, and is None for one token."""

    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None


class _Streamer:
    """Decodes and times tokens. transformers calls `put` with the prompt, and then with each new token."""

    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        self._tokenizer, self._write = tokenizer, write
        self.tokens: list[int] = []
        self.times: list[float] = []
        self.text = ""

    def put(self, ids: Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:
            self.tokens += ids.flatten().tolist()
            self._show(whole=False)

    def end(self) -> None:
        self._show(whole=True)

    def _show(self, whole: bool) -> None:
        text = self._tokenizer.decode(
            self.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        text = text if whole else text.rstrip(_UNFINISHED)
        if len(text) > len(self.text):
            self._write(text[len(self.text) :])
            self.text = text


def prompt_ids(tokenizer: Any, prompt: str, chat: bool) -> Tensor:
    """Returns the prompt's tokens as [1, length], inside the model's chat template if `chat` is set."""
    try:
        prompt.encode()
    except UnicodeError:
        raise UsageError("The prompt is not valid UTF-8; check the terminal's encoding.") from None
    if chat and not tokenizer.chat_template:
        raise UsageError("This model's tokenizer has no chat template; drop --chat.")
    if chat:
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt, add_special_tokens=not chat, verbose=False)["input_ids"]
    if not ids:
        raise UsageError("The prompt is empty; give some text for the model to continue.")
    return torch.tensor([ids])


def generate(
    model: Any, tokenizer: Any, ids: Tensor, count: int, temperature: float, write: Callable[[str], None]
) -> Generated:
    """Generates up to `count` tokens, and passes each piece of text to `write`. Temperature 0 is greedy."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise UsageError(
            f"{type(model).__name__} is not a causal language model, so it cannot continue a prompt."
        )
    max_length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if max_length is not None and ids.shape[1] + count > max_length:
        raise UsageError(
            f"The prompt's {ids.shape[1]} tokens and {count} more exceed the model's {max_length}; lower "
            "--max-tokens."
        )
    streamer, ids = _Streamer(tokenizer, write), ids.to(model.device)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    with torch.inference_mode():
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            streamer=streamer,
            use_cache=True,
            num_beams=1,  # whatever the model's own settings say, since only one text can stream
            num_return_sequences=1,
            **sampling,
        )
    began, first, *later = streamer.times
    rate = len(later) / (later[-1] - first) if later else None
    return Generated(streamer.text, ids.shape[1], len(streamer.tokens), first - began, rate)
