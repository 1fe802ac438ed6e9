"""The `--out` folder: who may write there, and how each file arrives whole."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from octavo.core.errors import UsageError, reason
from octavo.core.files import atomic_write
from octavo.training.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from octavo.training.learner import Learner
from octavo.training.metrics import Metrics, MetricsLog
from octavo.training.record import Record, read_record
from octavo.training.state import capture, restore

RECORD = "run.json"
METRICS = "metrics.jsonl"
CHECKPOINT = "checkpoint.safetensors"
RESULT = "result.json"
MODEL = "model"
LOCK = ".octavo-lock"
STAGING = ".octavo-partial"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint_path = path, path / CHECKPOINT
        self.saved_step = 0
        self._metrics = MetricsLog(path / METRICS)

    def require_unused(self) -> None:
        with self._explaining_faults():
            if self.path.exists() and not self.path.is_dir():
                raise UsageError(f"--out {self.path} is a file; give a new or empty folder.")
            names = {entry.name for entry in self.path.iterdir()} if self.path.exists() else set()
        if RECORD in names:
            raise UsageError(
                f"{self.path} already holds a run; add --resume to continue it, or choose another --out."
            )
        if others := sorted(names - {LOCK, STAGING}):
            raise UsageError(
                f"{self.path} holds other files, such as {others[0]}; give --out a new or empty folder."
            )

    def read_record(self) -> Record:
        with self._explaining_faults():
            if not (self.path / RECORD).is_file():
                raise UsageError(
                    f"{self.path} holds no run to resume; check --out, or drop --resume to start one."
                )
            return read_record(self.path / RECORD)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system frees the lock when its process dies, so a kill leaves none behind."""
        lock = FileLock(self.path / LOCK)
        with self._explaining_faults():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise UsageError(
                    f"Another process is training in {self.path}; wait for it, or choose another --out."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def find_checkpoint(self, record: Record) -> Callable[[Learner], None] | None:
        """Checks the latest checkpoint, if there is one, and gives what restores a learner from it."""
        if not self.checkpoint_path.exists():
            return None
        checkpoint = read_checkpoint(self.checkpoint_path)
        self._require_own(checkpoint.step, checkpoint.run, record)

        def restore_learner(learner: Learner) -> None:
            restore(learner.model, learner.optimizer, learner.scaler, checkpoint.tensors)
            learner.step = checkpoint.step

        return restore_learner

    def _require_own(self, step: int, run: dict[str, Any], record: Record) -> None:
        identity = record.identity()
        differing = [name for name, value in run.items() if identity.get(name) != value]
        if step > record.options.steps:
            differing.append("steps")
        if differing:
            raise UsageError(
                f"The checkpoint {self.checkpoint_path} belongs to another run: it and {RECORD} differ in "
                f"{', '.join(differing)}. Restore the two files from one run."
            )

    def begin(self, record: Record, step: int) -> int:
        """Get ready to train on from `step`. Returns how many of the steps so far have their metrics."""
        self.saved_step = step
        self._publish(RECORD, lambda path: path.write_text(record.to_json()))
        with self._explaining_faults():
            if step < record.options.steps:
                (self.path / RESULT).unlink(missing_ok=True)
            return self._metrics.rewind(step)

    def log(self, metrics: Metrics) -> None:
        with self._explaining_faults():
            self._metrics.append(metrics)

    def save(self, learner: Learner, record: Record) -> None:
        self._sync_metrics()
        tensors = capture(learner.model, learner.optimizer, learner.scaler)
        checkpoint = Checkpoint(learner.step, record.identity(), tensors)
        self._publish(CHECKPOINT, lambda path: write_checkpoint(checkpoint, path))
        self.saved_step = checkpoint.step

    def _sync_metrics(self) -> None:
        """A checkpoint must never be ahead of the metrics."""
        with self._explaining_faults():
            self._metrics.sync()

    def finish(self, export: Callable[[Path], None], result: str) -> None:
        """The result comes last, so it marks a run whose files are all there."""
        if not (self.path / RESULT).exists() or not (self.path / MODEL).exists():
            self._publish(MODEL, export)
            self._publish(RESULT, lambda path: path.write_text(result + "\n"))

    def _publish(self, name: str, write: Callable[[Path], object]) -> None:
        """Has `write` create a file or a folder, which then atomically takes the place of `name`."""
        with self._explaining_faults():
            shutil.rmtree(
                self.path / STAGING, ignore_errors=True
            )  # a kill may have left another name's draft
            with atomic_write(self.path / name, self.path / STAGING) as draft:
                write(draft.path)

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            kept = f" --resume continues from step {self.saved_step}." if self.saved_step else ""
            raise UsageError(f"Cannot use --out {self.path}: {reason(error)}.{kept}") from error
