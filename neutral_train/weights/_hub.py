"""Fetches "hf:repo/name[@revision][/file]" from the Hugging Face Hub, or from its local cache."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

from neutral_train._imports import require
from neutral_train.errors import CheckpointError, UsageError

_FORM = re.compile(r"hf:(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?(/(?P<file>.+))?")
_USUAL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def download(source: str) -> list[Path]:
    """Return the local path of the weights, or of each of their shards."""
    match = _FORM.fullmatch(source)
    if match is None:
        raise UsageError(f"A Hub source looks like 'hf:timm/resnet18.a1_in1k', not {source!r}.")
    hub = require("huggingface_hub", "hub", "Loading from the Hugging Face Hub")

    def fetch(name: str) -> Path:
        return Path(hub.hf_hub_download(match["repo"], name, revision=match["revision"]))

    names = [match["file"]] if match["file"] else _USUAL_FILES
    failures: list[Any] = []
    for name in names:
        try:
            path = fetch(name)
            if not name.endswith(".index.json"):
                return [path]
            shards = json.loads(path.read_bytes())["weight_map"].values()
            return [fetch(str(PurePosixPath(name).parent / each)) for each in sorted(set(shards))]
        except Exception as error:  # The client's errors differ from version to version.
            failures.append(error)
            if "EntryNotFound" not in type(error).__name__:
                failures = [error]  # The names before it were only guesses.
                break
    reason = str(failures[0]).strip().partition("\n")[0]
    raise CheckpointError(
        f"Cannot fetch {' or '.join(names)} from {match['repo']}: {reason} Check the name and the "
        f"network, or name the file: 'hf:{match['repo']}/FILE'."
    ) from failures[0]
