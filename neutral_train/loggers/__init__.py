"""Loggers for `Trainer(loggers=[...])`, and the run's own console, log files and TensorBoard."""

from neutral_train.loggers.base import Logger
from neutral_train.loggers.csv_logger import CSVLogger
from neutral_train.loggers.mlflow_logger import MLflowLogger
from neutral_train.loggers.wandb_logger import WandbLogger

__all__ = ["CSVLogger", "Logger", "MLflowLogger", "WandbLogger"]
