"""A logger for scripts: the console on rank 0, and a file on every rank."""

import logging
from pathlib import Path

from neutral_train.loggers.console import ConsoleHandler, LogFileHandler, log_file_path
from neutral_train.utils.files import StrPath

__all__ = ["setup_logger"]


def setup_logger(
    name: str | None = None,
    output_dir: StrPath | None = None,
    rank: int = 0,
    log_level: int = logging.INFO,
    color: bool = True,
) -> logging.Logger:
    """Return the logger `name`, writing to the console and to `output_dir/log_rank{rank}.txt`.

    Calling this again replaces the handlers that it added before. An earlier file is kept unless
    a new `output_dir` is given.

    Args:
        name: As for `logging.getLogger`. None is the root logger.
        output_dir: The folder of the log file. None adds no file.
        rank: This process's rank. Only rank 0 writes to the console.
        log_level: The least level that is written.
        color: Colour the console's lines, if it is a terminal.

    Example:
        >>> logger = setup_logger("my_script", "logs")  # doctest: +SKIP
        >>> logger.info("Loaded %d images.", 1797)  # doctest: +SKIP
    """
    logger = logging.getLogger(name)
    logger.setLevel(log_level)
    logger.propagate = False  # A parent's handlers would write each line again.
    for handler in list(logger.handlers):
        is_outdated_file = isinstance(handler, LogFileHandler) and output_dir is not None
        if isinstance(handler, ConsoleHandler) or is_outdated_file:
            logger.removeHandler(handler)
            handler.close()
    if rank == 0:
        logger.addHandler(ConsoleHandler(color))
    if output_dir is not None:
        logger.addHandler(LogFileHandler(log_file_path(Path(output_dir), rank)))
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())  # Or logging would fall back to stderr.
    return logger
