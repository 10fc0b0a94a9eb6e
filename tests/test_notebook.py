"""In a real Jupyter kernel."""

import re
import sys

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from support import ROOT, checkpoint_names

pytestmark = pytest.mark.needs("torch", "mxnet")


class Notebook:
    def __init__(self):
        self.manager = KernelManager(transport="ipc")
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=command)  # Not one that the machine has.
        self.manager.start_kernel()
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, code, interrupt_at=None):
        """Return all that the cell shows."""
        shown = []

        def show(message):
            content = message["content"]
            shown.append(content.get("text", "") + content.get("data", {}).get("text/plain", ""))
            assert message["msg_type"] != "error", content
            if interrupt_at and interrupt_at in shown[-1]:
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(code, output_hook=show, timeout=120)
        assert reply["content"]["status"] == "ok"
        return "".join(shown)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    yield (notebook := Notebook())
    notebook.client.stop_channels()
    notebook.manager.shutdown_kernel(now=True)


LONG_RUN = """
class Announce(nt.HookBase):
    def after_iter(self):
        if self.trainer.cur_iter == self.trainer.start_iter + 3:
            print("under way", flush=True)

batches = [(torch.ones(1, 2), torch.ones(1, 1))]
options = {"max_iters": 10**9, "loss_fn": "mse", "work_dir": "long"}
trainer = nt.Trainer(nn.Linear(2, 1), nt.optim.SGD(0.1), None, batches, **options)
trainer.register_hook(Announce())
trainer.train()
print("the cell goes on")
"""


def test_the_tutorial_runs_and_an_interrupt_saves_and_returns(notebook):
    page = (ROOT / "docs/tutorial-pytorch.md").read_text()
    cells = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert ["Trained" in notebook.run(cell) for cell in cells] == [False, True, False]

    shown = notebook.run(LONG_RUN, interrupt_at="under way")
    assert "the cell goes on" in shown and "Run it again to continue" in shown
    assert not re.search("Traceback|SystemExit|Warning", shown)
    (saved,) = checkpoint_names("long")
    assert f"Resuming from long/checkpoints/{saved}" in notebook.run(LONG_RUN, "under way")
