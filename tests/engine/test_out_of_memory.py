import sys

import pytest

import neutral_train as nt
from support.warm import run_warm


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_retry_finds_the_failed_calls_memory_freed(kit):
    script = """
        import resource, sys, numpy as np, neutral_train as nt, support
        kit = support.kit_for(sys.argv[1])
        ones = sys.modules["torch"].ones if kit.name == "torch" else sys.modules["mxnet"].nd.ones

        def allocate(count):  # 400 MB each, kept in a cycle that only a collection frees.
            kept = []
            kept.append(kept)
            for _ in range(count):
                kept.append(ones((100_000_000,)))
            return kept[-1][:3] * 2

        nt.safe_run(allocate, {"count": 1})  # Starts the threads, which take address space too.
        import gc; gc.collect(); gc.disable()
        nt.safe_run(lambda: None, {})
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 1_100_000_000, resource.RLIM_INFINITY))
        print(nt.safe_run(allocate, {"count": 4}))
        print(nt.safe_run(lambda: np.ones(10**10), {}))
        status, result = nt.torch_safe_run(allocate, {"count": 2})
        print(status, kit.numpy(result))
    """
    assert run_warm(script, kit.name)[0].splitlines() == ["(1, None)", "(1, None)", "0 [2. 2. 2.]"]


def test_other_errors_pass_through(kit):
    with pytest.raises(RuntimeError, match=r"(?i)shape"):
        nt.safe_run(lambda x: kit.linear(3, 2)(x), {"x": kit.array(kit.data()[0])})
