"""The time of `import neutral_train` in a new process, against `import numpy`."""

import subprocess
import sys

from rounds import print_ratios

ROUNDS = 15
CODE = "import time; started = time.perf_counter(); import {}; print(time.perf_counter() - started)"

seconds = {"numpy": [], "neutral_train": []}
for _ in range(ROUNDS):
    for name, own in seconds.items():
        own.append(float(subprocess.check_output([sys.executable, "-c", CODE.format(name)])))
print_ratios(seconds, "numpy")
