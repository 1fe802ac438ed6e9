"""The `--out` folder of a parallel run. All ranks write the checkpoint, and the first one the rest."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from octavo.core.errors import UsageError
from octavo.integrations.checkpoint import load_checkpoint, save_checkpoint
from octavo.integrations.storage import INDEX, Reader
from octavo.training.folder import RunFolder
from octavo.training.learner import Learner
from octavo.training.metrics import Metrics
from octavo.training.process_group import Team
from octavo.training.record import Record


class ShardedFolder(RunFolder):
    def __init__(self, path: Path, team: Team) -> None:
        super().__init__(path)
        self.checkpoint_path, self._team = path / "checkpoint", team

    def require_unused(self) -> None:
        self._team.led(super().require_unused)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._team.led(partial(stack.enter_context, super().locked()))
            yield

    def find_checkpoint(self, record: Record) -> Callable[[Learner], None] | None:
        if not self._team.led((self.checkpoint_path / INDEX).exists):
            return None
        extra: Any = Reader(self.checkpoint_path).fields["extra"]
        if not isinstance(extra, dict) or extra.keys() != {"step", "run", "loss_scaler"}:
            raise UsageError(f"octavo train did not write {self.checkpoint_path}; restore the run's own.")
        self._require_own(extra["step"], extra["run"], record)

        def restore(learner: Learner) -> None:
            load_checkpoint(self.checkpoint_path, learner.model, learner.optimizer)
            learner.scaler.load_state_dict(extra["loss_scaler"])
            learner.step = extra["step"]

        return restore

    def begin(self, record: Record, step: int) -> int:
        self.saved_step = step
        return self._team.led(partial(super().begin, record, step))

    def log(self, metrics: Metrics) -> None:
        if self._team.leads:
            super().log(metrics)

    def save(self, learner: Learner, record: Record) -> None:
        self._team.led(self._sync_metrics)
        extra = {"step": learner.step, "run": record.identity(), "loss_scaler": learner.scaler.state_dict()}
        save_checkpoint(self.checkpoint_path, learner.model, learner.optimizer, extra=extra)
        self.saved_step = learner.step

    def finish(self, export: Callable[[Path], None], result: str) -> None:
        self._team.led(partial(super().finish, export, result))
