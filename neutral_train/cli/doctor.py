"""Try each framework in a process of its own, and name the fix for what is broken."""

import argparse
import signal
import subprocess
import sys

from neutral_train.backend.bridges import bridges
from neutral_train.backend.contracts import Framework
from neutral_train.backend.registry import frameworks, unavailable_reason
from neutral_train.misc import collect_env
from neutral_train.utils.text import last_line

_TIMEOUT_SECONDS = 180
_PROBE = (
    "import sys; from neutral_train.backend.registry import frameworks; "
    "framework = frameworks()[sys.argv[1]]; framework.repair_imports(); "
    "print(framework.checks()[sys.argv[2]]())"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    print(collect_env(), end="\n\n")
    outcomes, working = [], {}
    for framework in frameworks().values():
        if reason := unavailable_reason(framework):
            print(f"absent  {reason}")
            continue
        for check in framework.checks():
            outcomes.append(_probe(framework, check))
            if not outcomes[-1]:
                break  # The later checks stand on this one.
            working[framework.name] = framework.title
    for own, other in bridges():
        if own in working and other in working:
            print(
                f"note    A {working[own]} model can train on a GPU that only {working[other]} "
                f'sees: pass backend="{other}" to the Trainer.'
            )
    return 0 if outcomes and all(outcomes) else 1


def _probe(framework: Framework, check: str) -> bool:
    command = [sys.executable, "-c", _PROBE, framework.name, check]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        problem, details = f"no answer within {_TIMEOUT_SECONDS} seconds", ""
    else:
        if result.returncode == 0:
            print(f"ok      {check} {last_line(result.stdout)}", flush=True)
            return True
        problem, details = last_line(result.stderr), result.stderr
        if result.returncode < 0:
            problem = f"it crashed ({signal.strsignal(-result.returncode)})"
    fix = framework.fix_for(problem) or (details and framework.fix_for(details[-2000:]))
    print(f"BROKEN  {check}: {problem}")
    print(f"        Fix: {fix or f'In a new environment, {framework.install_hint()}.'}", flush=True)
    return False
