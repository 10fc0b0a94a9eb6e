"""How `summary` and `compare` grow with a Gluon model's depth: python benchmarks/tool_scaling.py

Ten times the layers should take about ten times as long. It reports CPU time, which other work on
the machine hardly changes.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import neutral_train_mxnet  # noqa: F401

# isort: split
import mxnet as mx
import numpy as np
import torch

import neutral_train as nt

WIDTH = 8
EXAMPLE = np.random.RandomState(0).randn(4, WIDTH)


def gluon_net(depth: int, kind: str) -> Any:
    net = mx.gluon.nn.HybridSequential()
    for _ in range(depth):
        net.add(mx.gluon.nn.Dense(WIDTH, in_units=WIDTH), mx.gluon.nn.Activation("tanh"))
    net.initialize()
    net.hybridize(kind == "hybridized")
    data = mx.sym.var("data")
    return mx.gluon.SymbolBlock(net(data), data, net.collect_params()) if kind == "graph" else net


def twin(depth: int) -> torch.nn.Module:
    pairs = ((torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()) for _ in range(depth))
    return torch.nn.Sequential(*(layer for pair in pairs for layer in pair))


def summary(net: Any, other: torch.nn.Module) -> None:
    nt.debug.summary(net, EXAMPLE.shape)


def compare(net: Any, other: torch.nn.Module) -> None:
    report = nt.parity.compare(net, other, EXAMPLE)
    assert report.ok and "updates" in report.passed, report


def seconds(tool: Callable[[Any, Any], None], depth: int, kind: str) -> float:
    models = gluon_net(depth, kind), twin(depth)
    start = time.process_time()
    tool(*models)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=50, help="dense layers of the smaller model")
    depth = parser.parse_args().depth
    print(f"{'Tool':8} {'Model':11} {depth:>7} {10 * depth:>7}  Ratio")
    for tool in (summary, compare):
        for kind in ("eager", "hybridized", "graph"):
            _, small, large = (seconds(tool, n, kind) for n in (2, depth, 10 * depth))
            print(f"{tool.__name__:8} {kind:11} {small:6.2f}s {large:6.2f}s  {large / small:5.1f}")


if __name__ == "__main__":
    main()
