"""The loop of steps, with its metrics, checkpoints and clean stops."""

import time
from collections import deque
from contextlib import nullcontext

from octavo.conversion.fusion.fusion_plan import wishes_of
from octavo.insight.monitoring.monitor import Monitor
from octavo.training.errors import DivergedError, StoppedError
from octavo.training.folder import RunFolder
from octavo.training.learner import Learner
from octavo.training.metrics import Metrics
from octavo.training.pages import MONITOR_LOG
from octavo.training.readback import Readback
from octavo.training.record import Record
from octavo.training.report import Observer
from octavo.training.signals import held_signals


def take_steps(
    learner: Learner, record: Record, folder: RunFolder | None, observer: Observer
) -> tuple[float | None, float | None]:
    """Train to the run's last step. Returns the last loss and the tokens a second, if a step was left."""
    options, first_step = record.options, learner.step + 1
    loss, began, saving = None, time.perf_counter(), 0.0
    unread: deque[Readback] = deque()
    no_signals: list[int] = []
    with (
        held_signals() if folder else nullcontext(no_signals) as signals,
        _monitor(learner, folder, observer) as monitor,
    ):

        def tell_all_but(newest: int) -> None:
            nonlocal loss
            while len(unread) > newest:
                metrics = unread.popleft().metrics()
                loss = metrics.loss
                _tell(metrics, learner, folder, observer)

        while learner.step < options.steps:
            try:
                unread.append(learner.train_step())
            except DivergedError:
                monitor.step()  # if this step was sampled, it names the layer
                raise
            monitor.step(unread[-1].loss)
            with monitor.phase("other"):
                # The device works on the newest step while the host waits for the one before.
                last = learner.step == options.steps
                tell_all_but(1 if options.defer_metrics and not last and learner.step > first_step else 0)
                # A signal to any rank stops all.
                stop = learner.team.largest(signals[0] if signals else 0) if folder else 0
                if folder and (stop or last or learner.step % options.save_every == 0):
                    tell_all_but(0)
                    paused = time.perf_counter()
                    _save(learner, record, folder, stop)
                    saving += time.perf_counter() - paused
            # The first step compiles kernels, so its time counts only if it is the only one.
            if learner.step == first_step < options.steps:
                began, saving = time.perf_counter(), 0.0
        seconds = time.perf_counter() - began - saving
    timed_steps = max(1, options.steps - first_step)
    return loss, None if loss is None else timed_steps * options.tokens_per_step / seconds


def _monitor(learner: Learner, folder: RunFolder | None, observer: Observer) -> Monitor:
    logs = learner.team.leads and learner.step < learner.options.steps
    wishes = wishes_of(learner.model)
    return Monitor(
        learner.model,
        folder.path / MONITOR_LOG if folder and logs else None,
        callback=observer.monitored,
        first_step=learner.step + 1,
        # A sample's hooks send these layers down another route, which may round differently.
        repeatable=wishes.blocks or wishes.merge,
    )


def _tell(metrics: Metrics, learner: Learner, folder: RunFolder | None, observer: Observer) -> None:
    if folder:
        folder.log(metrics)
    observer.stepped(metrics)
    if metrics.grad_norm is None:
        observer.warned(
            f"Step {metrics.step} was skipped: {learner.scaler.overflow} overflowed. "
            f"The loss scale is now {learner.scaler.get_scale():g}."
        )


def _save(learner: Learner, record: Record, folder: RunFolder, stop: int) -> None:
    """`stop` is the number of the signal that ends the run, or 0."""
    learner.require_sound()
    folder.save(learner, record)
    if stop:
        raise StoppedError(
            f"Stopped and saved after step {learner.step}; continue with --resume --out {folder.path}", stop
        )
