import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from neutral_train.errors import CheckpointError
from neutral_train.weights.sources import read_weights

huggingface_hub = pytest.importorskip("huggingface_hub")

ROOT = Path("cache/models--org--name")


@pytest.fixture(autouse=True)
def from_the_cache_alone(monkeypatch):
    download = huggingface_hub.hf_hub_download

    def cached(*args, **options):
        return download(*args, **options, cache_dir="cache", local_files_only=True)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", cached)


def snapshot(revision, digit=0):
    ref, folder = ROOT / "refs" / revision, ROOT / "snapshots" / (str(digit) * 40)
    ref.parent.mkdir(parents=True, exist_ok=True)
    ref.write_text(folder.name)
    folder.mkdir(parents=True)
    return folder


def test_a_revision_with_slashes():
    for digit, revision in enumerate(["main", "refs/pr/1", "fix/bias"]):
        folder = snapshot(revision, digit)
        save_file({"w": np.array([digit])}, folder / "model.safetensors")
        save_file({"w": np.array([-digit])}, folder / "other")
    ends = {"": 0, "@refs/pr/1": 1, "@refs/pr/1/other": -1, "@fix%2Fbias": 2}
    assert {end: read_weights(f"hf:org/name{end}", None)["w"].item() for end in ends} == ends


@pytest.mark.needs("torch")
def test_shards_in_pytorchs_format():
    import torch

    folder, shards = snapshot("main"), {"a": "1.bin", "b": "2.bin"}
    index = folder / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": shards}))
    for value, (name, shard) in enumerate(shards.items()):
        torch.save({name: torch.tensor(value)}, folder / shard)
    assert read_weights("hf:org/name", None) == {"a": 0, "b": 1}
    (folder / "2.bin").unlink()
    with pytest.raises(CheckpointError, match=r"Cannot fetch 2\.bin from org/name"):
        read_weights("hf:org/name", None)
    index.write_text("{}")
    with pytest.raises(CheckpointError, match="no index of shards"):
        read_weights("hf:org/name", None)
