"""The exceptions that the library raises. Each message names the thing, the cause and the fix."""

__all__ = [
    "CheckpointError",
    "ConfigError",
    "ConversionError",
    "DataError",
    "DistributedError",
    "MissingDependencyError",
    "NeutralTrainError",
    "NonFiniteError",
    "PairingError",
    "ShapeError",
    "TrainingInterrupted",
    "UsageError",
]


class NeutralTrainError(Exception):
    """Base of the library's errors.

    Args:
        *args: The message, as for any exception. Every subclass takes the same.
    """

    _exit_status = 2  # Of the command line: 2 for bad input, 1 for a run that failed.


class UsageError(NeutralTrainError, ValueError):
    """An argument or a call that cannot work."""


class ConfigError(UsageError):
    """A config file or an override that cannot be used."""


class DataError(UsageError):
    """A dataset, loader or batch that cannot be used."""


class ShapeError(UsageError):
    """A layer cannot take the shape that it is given."""


class PairingError(UsageError):
    """Two models' weights cannot be paired, or can be in several ways."""


class ConversionError(UsageError):
    """A model that cannot be converted exactly, or whose conversion fails its check."""


class CheckpointError(UsageError):
    """A checkpoint that cannot be written, read or applied."""


class MissingDependencyError(NeutralTrainError, ImportError):
    """An optional package that is absent or does not load."""


class NonFiniteError(NeutralTrainError, FloatingPointError):
    """A loss, gradient or statistic is NaN or infinite. The update was not made."""

    _exit_status = 1


class DistributedError(NeutralTrainError, RuntimeError):
    """Another rank has failed, is lost or stuck, or is doing something else."""

    _exit_status = 1


class TrainingInterrupted(SystemExit):
    """A signal stopped the run, and it was saved. Uncaught, it exits with 128 + `signal_number`.

    It is no `Exception`, so that `except Exception` does not swallow a stop.

    Args:
        signal_number: The signal's, such as 15 for SIGTERM.
    """

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number
