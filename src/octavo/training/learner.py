"""A converted model with its optimizer and data: one step, the validation loss and a sample."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F

from octavo.conversion import convert
from octavo.conversion.convert import allowing_no_conversion
from octavo.conversion.fusion.loss import LossForward
from octavo.core.errors import UsageError
from octavo.core.recipe import Recipe
from octavo.nn.shards import local_part
from octavo.optim import AdamW, LossScaler
from octavo.training.corpus import Corpus
from octavo.training.errors import DivergedError
from octavo.training.metrics import Metrics
from octavo.training.options import Options
from octavo.training.parallel import spread, whole_weights
from octavo.training.schedule import learning_rate
from octavo.training.source import Source
from octavo.training.team import Team
from octavo.tuning.measure import measure
from octavo.tuning.plan import TuningPlan

BETAS = (0.9, 0.95)
WEIGHT_DECAY = 0.1
MAX_GRAD_NORM = 1.0
PROMPT_TOKENS = 16
TEMPERATURE = 0.8
TOP_K = 40


class Learner:
    """Tune it or let it follow a plan, then call `begin` once, and then train."""

    def __init__(
        self,
        source: Source,
        corpus: Corpus,
        options: Options,
        recipe: Recipe,
        device: torch.device,
        team: Team,
    ) -> None:
        self.source, self.corpus, self.options, self.device = source, corpus, options, device
        self.team, self.peak_lr = team, options.lr or source.default_lr
        self.step = 0
        torch.manual_seed(options.seed)
        self.model = source.build()
        if options.parallel != "fsdp":  # FSDP moves one block at a time, and keeps a part of each
            self.model.to(device)
        with allowing_no_conversion():
            fuse_loss = options.fuse and source.takes_labels
            convert(
                self.model,
                recipe,
                fuse=options.fuse,
                fuse_loss=fuse_loss,
                fp8_attention=options.fp8_attention,
            )
        self._trained_model = self.model
        self.scaler = LossScaler(self.model, enabled=recipe.dtype == torch.float16)

    def tune(self) -> tuple[TuningPlan, str]:
        """Time the model on this rank's part of the first batch. Gives the plan and its table."""
        batch, _ = self.team.share(next(self.corpus.training_batches(self.options, 1)))
        return measure(self.model.to(self.device), lambda: self._loss(batch), None)

    def follow(self, plan: TuningPlan) -> None:
        with allowing_no_conversion():
            plan.apply(self.model)

    def begin(self) -> None:
        self._trained_model = spread(self.model, self.options.parallel, self.team, self.device)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in trained if parameter.dim() > 1]},
            {"params": [parameter for parameter in trained if parameter.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = AdamW(
            groups, betas=BETAS, weight_decay=WEIGHT_DECAY, state_format=self.options.optimizer_state
        )

    def train_step(self) -> Metrics:
        """Take the next step. A non-finite loss or gradient raises before any weight changes.

        Under loss scaling, a non-finite gradient only skips the step.
        """
        step = self.step + 1
        self._seed_dropout(step)
        self.model.train()
        total = self.team.total(self._accumulate_gradients(step)) / self.team.size
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        loss, grad_norm = torch.stack((total, local_part(norm, total))).tolist()
        _require_finite(loss, f"The loss at step {step}")
        if self.scaler.overflow and self.scaler.get_scale() > 1:
            grad_norm = None
        else:
            _require_finite(grad_norm, f"The gradient norm at step {step}")
        lr = learning_rate(step, self.options.steps, self.peak_lr)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.step = step
        return Metrics(step, loss, lr, grad_norm)

    def _accumulate_gradients(self, step: int) -> torch.Tensor:
        """Ranks average their gradients, so each weighs its loss by its part of the batch."""
        total, replicated = torch.zeros((), device=self.device), self.options.parallel == "ddp"
        for number, batch in enumerate(self.corpus.training_batches(self.options, step), 1):
            rows, count = self.team.share(batch)
            unfinished = replicated and number < self.options.accumulate
            with cast(Any, self._trained_model).no_sync() if unfinished else nullcontext():
                share = self._loss(rows) / (self.options.accumulate * len(batch) / (count * self.team.size))
                self.scaler.scale(share).backward()
            total += share.detach()
        for name, parameter in self.model.named_parameters() if replicated else ():
            if parameter.requires_grad and parameter.grad is None:
                raise UsageError(f"{name} gets no gradient, and DDP waits for all; use --parallel fsdp.")
        return total

    def exporter(self) -> Callable[[Path], None]:
        """What writes the trained model on the first rank. Under FSDP, all ranks must call this."""
        if self.options.parallel != "fsdp":
            return partial(self.source.export, self.model)
        weights = whole_weights(self.model)

        def export(folder: Path) -> None:
            whole = self.source.build()
            whole.load_state_dict(weights)
            self.source.export(whole, folder)

        return export

    def require_sound(self) -> None:
        """A step with a finite loss can still ruin the weights, so try them before they are saved."""
        batch = next(self.corpus.training_batches(self.options, self.step + 1))
        _require_finite(self._mean_loss([batch]), f"The loss after step {self.step}")

    def validation_loss(self) -> float:
        loss = self._mean_loss(self.corpus.validation_batches(self.options, self.source.validation_tokens))
        _require_finite(loss, f"The validation loss after step {self.step}")
        return loss

    @torch.no_grad()
    def sample(self) -> str:
        """The first tokens of the held-out text, and how the model goes on."""
        self.model.eval()
        generator = torch.Generator().manual_seed(self.options.seed)
        tokens = self.corpus.validation[:PROMPT_TOKENS].tolist()
        for _ in range(self.source.sample_tokens):
            context = torch.tensor([tokens[-self.options.seq_len :]], device=self.device)
            logits = self.source.logits(self.model, context)[0, -1].double().cpu()
            _require_finite(logits.max().item(), f"A logit after step {self.step}")
            best = logits.topk(min(TOP_K, len(logits)))
            choice = torch.multinomial((best.values / TEMPERATURE).softmax(0), 1, generator=generator)
            tokens.append(int(best.indices[choice]))
        return self.source.decode(tokens)

    def _loss(self, batch: torch.Tensor) -> torch.Tensor:
        batch = batch.to(self.device)
        inputs, targets, training = batch[:, :-1], batch[:, 1:], self.model.training
        model = self._trained_model if training else self.model
        if training and isinstance(self.model, LossForward):
            return model(input_ids=inputs, labels=inputs, shift_labels=targets, use_cache=False).loss
        return F.cross_entropy(self.source.logits(model, inputs).flatten(0, 1).float(), targets.flatten())

    @torch.no_grad()
    def _mean_loss(self, batches: Iterable[torch.Tensor]) -> float:
        self.model.eval()
        if isinstance(self.model, LossForward):  # a whole batch's logits may not fit, as training has none
            batches = (part for batch in batches for part in batch.split(self.team.size))
        losses = [(self._loss(rows).item(), count) for rows, count in map(self.team.share, batches)]
        sums = [sum(loss * count for loss, count in losses), sum(count for _, count in losses)]
        total, windows = self.team.total(torch.tensor(sums, dtype=torch.float64)).tolist()
        return total / windows

    def _seed_dropout(self, step: int) -> None:
        """Seeding each step afresh leaves no generator state for a checkpoint to carry."""
        seeds = np.random.SeedSequence([self.options.seed, step], spawn_key=[1 + self.team.rank])
        seed = int(seeds.generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)


def _require_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise DivergedError(f"{what} is {value}, so the run stopped; try a lower --lr or a wider --recipe.")
