import ast

import pytest

from support import ROOT, run_python

ONE_STEP = """
    import sys, neutral_train as nt, support

    def one_step(name):
        kit = support.kit_for(name)
        model = kit.mlp()
        before = kit.weights(model)
        parts = model, nt.optim.SGD(0.1), None, kit.batches()
        nt.Trainer(*parts, max_iters=1, loss_fn="mse", work_dir=name).train()
        assert support.differ(before, kit.weights(model))
"""


def test_importing_the_library_loads_no_framework():
    script = """
        import sys, neutral_train, neutral_train_torch, neutral_train_mxnet, neutral_train.cli
        neutral_train.set_random_seed(0), neutral_train.collect_env()
        print(*{"torch", "mxnet", "gluoncv", "tensorboardX", "rich"} & sys.modules.keys())
    """
    assert run_python(script).strip() == ""


@pytest.mark.needs("torch", "mxnet")
def test_a_gluon_run_does_not_load_pytorch():
    assert run_python(f"{ONE_STEP}\n    one_step('mxnet'); print('torch' in sys.modules)").endswith(
        "False\n"
    )


def test_each_backend_works_where_the_other_cannot_be_imported(kit):
    other = {"torch": "mxnet", "mxnet": "torch"}[kit.name]
    script = f"""{ONE_STEP}
    class Absent:
        def find_spec(self, name, *_):
            if name == {other!r}:
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, Absent())
    one_step({kit.name!r})
    """
    assert "Iter: [0/0]" in run_python(script)


@pytest.mark.needs("torch", "mxnet")
@pytest.mark.parametrize(
    ("order", "threads"),
    [
        ("mxnet torch", None),
        ("torch mxnet", None),
        pytest.param("torch mxnet", "1", marks=pytest.mark.slow),
    ],
)
def test_both_frameworks_work_in_either_order_at_full_thread_count(order, threads):
    script = f"""{ONE_STEP}
    import neutral_train_mxnet
    for name in sys.argv[1:]:
        __import__(name)
    import gluoncv, threadpoolctl, torch
    gluoncv.model_zoo.get_model("cifar_resnet20_v1")
    for name in sys.argv[1:]:
        one_step(name)
    pools = threadpoolctl.threadpool_info()
    print(torch.get_num_threads(), *(p["num_threads"] for p in pools if "/mxnet/" in p["filepath"]))
    """
    from neutral_train.utils.cores import usable_cores

    alone = run_python("import torch; print(torch.get_num_threads())", OMP_NUM_THREADS=threads)
    output = run_python(script, *order.split(), OMP_NUM_THREADS=threads)
    for_torch, for_mxnet = map(int, output.splitlines()[-1].split())
    assert for_torch >= min(int(alone), usable_cores())
    assert for_mxnet == min(int(threads or usable_cores()), 64)  # OpenBLAS stops at 64.
    assert threads is None or for_torch == 1


@pytest.mark.needs("mxnet")
def test_the_repair_also_works_after_a_failed_import():
    script = """
        try:
            import mxnet
        except AttributeError:
            import neutral_train_mxnet, mxnet
            print(mxnet.nd.ones(3).sum().asscalar())
    """
    assert run_python(script).strip() == "3.0"


def test_mxnet_beside_numpy_2_or_on_a_new_python_names_the_fix(tmp_path):
    (tmp_path / "mxnet.py").write_text("")
    script = """
        import numpy
        numpy.__version__ = "2.1.0"
        import neutral_train_mxnet
        try:
            import mxnet
        except ImportError as error:
            print(error)
    """
    message = run_python(script)
    assert 'pip install "numpy<2"' in message or "use Python 3.10, 3.11 or 3.12" in message


OLD_SCRIPT = "import gluoncv, mxnet; print(mxnet.nd.ones(3).sum().asscalar())"


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize(
    "way",
    [
        "import neutral_train_mxnet; exec(old)",
        "registry.get_backend('mxnet'); exec(old)",
        "main(['run', 'old.py'])",
        "with repairing_on_import(): exec(old)",
    ],
)
def test_mxnet_is_repaired_once_it_is_asked_for(tmp_path, way):
    (tmp_path / "old.py").write_text(OLD_SCRIPT)
    script = f"""
        import sys
        from neutral_train.backend import registry
        from neutral_train.cli import main
        from neutral_train.utils.import_hooks import repairing_on_import

        old, finders = {OLD_SCRIPT!r}, list(sys.meta_path)
        with repairing_on_import():
            assert registry.frameworks()["mxnet"].is_installed()
        assert "neutral_train_mxnet" not in sys.modules and sys.meta_path == finders
        {way}
    """
    assert run_python(script).split()[-1] == "3.0"


def test_a_backend_imports_only_the_public_part_of_the_core():
    allowed = {"backend.contracts", "backend.helpers", "errors", "optim"}
    for file in (ROOT / "backends").glob("neutral_train_[mt]*/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "neutral_train":
                for alias in node.names:
                    paths = {node.module, f"{node.module}.{alias.name}"}
                    assert paths & {f"neutral_train.{name}" for name in allowed}, file
