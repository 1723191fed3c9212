"""Turns on many machines. Temporal says which worker looks at a session and when; the log says what is to be done."""

from turnwheel.core.errors import UsageError, missing_extra

try:
    from turnwheel.cluster.dispatch import TemporalDispatcher
    from turnwheel.cluster.worker import run_worker
except ModuleNotFoundError as error:
    raise UsageError(missing_extra("Running turns on Temporal", "cluster")) from error

__all__ = ["TemporalDispatcher", "run_worker"]
