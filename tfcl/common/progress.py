"""Logging and progress reporting. Progress is shown only if `display` is set."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta

logger = logging.getLogger("tfcl")

ProgressCallback = Callable[[float], None]
Display = Callable[[str, float], contextlib.AbstractContextManager[ProgressCallback]]

display: ContextVar[Display | None] = ContextVar("display", default=None)
_SLOW_JOB_THRESHOLD = timedelta(hours=1)
_MIN_MEASUREMENT_SECONDS = 5


class EtaEstimator:
    """Estimates a job's remaining time from the first report on, which excludes compilation."""

    def __init__(self, total: float) -> None:
        self._total = total
        self._first_report: tuple[float, float] | None = None

    def estimate_remaining(self, completed: float) -> timedelta | None:
        """Returns the remaining time, or None until progress was measured for long enough."""
        now = time.monotonic()
        self._first_report = self._first_report or (now, completed)
        start_time, initial_completed = self._first_report
        elapsed_seconds = now - start_time
        if elapsed_seconds < _MIN_MEASUREMENT_SECONDS or completed <= initial_completed:
            return None
        return timedelta(
            seconds=round(
                (self._total - completed) * elapsed_seconds / (completed - initial_completed)
            )
        )


@contextlib.contextmanager
def track_progress(
    description: str, total: float, slow_hint: str = ""
) -> Iterator[ProgressCallback]:
    """Reports the progress of a job. Nested jobs are not displayed.

    Args:
        description: The name of the job.
        total: The amount of work, in any unit.
        slow_hint: Logged in a warning if the first estimate of the remaining time exceeds an hour.

    Yields:
        A callback that takes the cumulative amount of completed work.
    """
    create_display = display.get()
    estimator = EtaEstimator(total)
    with contextlib.ExitStack() as stack:
        update_display = (
            stack.enter_context(create_display(description, total)) if create_display else None
        )
        stack.callback(display.reset, display.set(None))

        def report_progress(completed: float) -> None:
            nonlocal slow_hint
            if slow_hint and (remaining := estimator.estimate_remaining(completed)) is not None:
                if remaining > _SLOW_JOB_THRESHOLD:
                    hours = remaining / timedelta(hours=1)
                    logger.warning(
                        "%s will take about %.1f hours. %s", description, hours, slow_hint
                    )
                slow_hint = ""
            if update_display:
                update_display(completed)

        yield report_progress
