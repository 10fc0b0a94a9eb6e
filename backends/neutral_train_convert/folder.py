"""Writes a converted model as a folder that needs neither MXNet nor this library."""

import inspect
import json
import textwrap
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from neutral_train.errors import UsageError
from neutral_train.utils.checks import listing
from neutral_train.utils.files import atomic_write, write_text
from neutral_train_convert.checks.recording import record
from neutral_train_convert.conversion import Conversion
from neutral_train_convert.helpers import checking
from neutral_train_convert.writing.formatting import WIDTH

_RECORDING = {"format": "neutral_train.port_recording", "format_version": "2"}
_FILES = {
    "model.py": "the model, as the class Model",
    "weights.safetensors": "its weights",
    "weight_map.yaml": "the original's names for them, to resume a Gluon checkpoint",
    "recording.safetensors": "what the verified model computed",
    "test_model.py": "checks the model against the recording, under pytest",
}
_USAGE = """\
    model = Model()
    model.load_state_dict(safetensors.torch.load_file("weights.safetensors"))"""
_TEST_IMPORTS = {
    "import math\n": "import json\nimport math\nimport runpy\n",
    "from typing": "from pathlib import Path\nfrom typing",
    "import torch\n": (
        "import pytest\nimport torch\nfrom safetensors import safe_open\n"
        "from safetensors.torch import load_file\n"
    ),
}
_TESTS = """

HERE = Path(__file__).parent
with safe_open(HERE / "recording.safetensors", "pt") as file:
    CASES = json.loads(file.metadata()["cases"])


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_the_model_computes_what_it_did_when_it_was_verified(case):
    # Not imported, because cached bytecode can hide an edit.
    model = runpy.run_path(str(HERE / "model.py"))["Model"]().double()
    model.load_state_dict(load_file(HERE / "weights.safetensors"))
    recording = load_file(HERE / "recording.safetensors")
    found = results(prepared(model, recording, case), recording, case)
    measured = errors(found, under(f"{case['name']}/", recording))
    assert measured
    assert beyond_limits(measured, case) == [], (
        "To find the layer: neutral-train compare ORIGINAL model.py:Model SHAPE"
    )
"""


def refuse_to_overwrite(folder: Path) -> None:
    if existing := [name for name in _FILES if (folder / name).exists()]:
        raise UsageError(
            f"{folder} already holds {listing(existing)}. Choose another with -o, or replace "
            "them with --force."
        )


def write_folder(conversion: Conversion, folder: Path) -> dict[str, str]:
    """Return the files' names, with what each is for."""
    converted, verification = conversion.converted, conversion.verification
    # The reason for an unverified model is left out: it may quote a path or an error.
    verdict = conversion.verdict if verification else "It has not been verified against MXNet."
    paragraphs = [textwrap.fill(text, WIDTH) for text in (verdict, *conversion.notes)]
    about = "\n\n".join(["A model converted from MXNet. To use it:", _USAGE, *paragraphs])
    about = about.replace("\\", "\\\\").replace('"""', r"\"\"\"")
    state = {name: tensor.clone() for name, tensor in converted.model.state_dict().items()}
    recording = record(converted.model, verification) if verification else None
    try:
        write_text(folder / "model.py", f'"""{about}\n"""\n\n{converted.source.code}')
        with atomic_write(folder / "weights.safetensors") as partial:
            save_file(state, partial, {"format": "pt"})
        converted.weight_map().save(folder / "weight_map.yaml")
        if recording is None:
            for name in ("recording.safetensors", "test_model.py"):
                (folder / name).unlink(missing_ok=True)  # They were of another model.
        else:
            tensors = {name: t.contiguous().clone() for name, t in recording.tensors.items()}
            metadata = {**_RECORDING, "cases": json.dumps(recording.cases)}
            with atomic_write(folder / "recording.safetensors") as partial:
                save_file(tensors, partial, metadata)
            write_text(folder / "test_model.py", _test_source())
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot write into {folder}: {error}.") from error
    return {name: purpose for name, purpose in _FILES.items() if (folder / name).exists()}


def _test_source() -> str:
    source = inspect.getsource(checking)
    for old, new in _TEST_IMPORTS.items():
        source = source.replace(old, new, 1)
    return source + _TESTS
