"""Fetches "hf:repo/name[@revision][/file]" from the Hugging Face Hub, or from its local cache."""

import json
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from neutral_train.errors import CheckpointError, UsageError
from neutral_train.utils.imports import require

_FORM = re.compile(
    r"hf:(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>refs/[^/]+/[^/]+|[^/]+))?(/(?P<file>.+))?"
)
_INDEX = ".index.json"
_USUAL_FILES = [
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX)
]


def download(source: str) -> list[Path]:
    """Return the local path of the weights, or of each of their shards."""
    match = _FORM.fullmatch(source)
    if match is None:
        raise UsageError(f"A Hub source looks like 'hf:timm/resnet18.a1_in1k', not {source!r}.")
    hub = require("huggingface_hub", "hub", "Loading from the Hugging Face Hub")
    repo, revision = match["repo"], match["revision"] and unquote(match["revision"])

    def fetch(*names: str) -> tuple[str, Path]:
        """Fetch the first of `names` that exists."""
        for name in names:
            try:
                return name, Path(hub.hf_hub_download(repo, name, revision=revision))
            except Exception as error:  # The client's errors differ from version to version.
                failure = error
                if "EntryNotFound" not in type(error).__name__:
                    break
        reason = str(failure).strip().partition("\n")[0]
        at = f" at the revision {revision} (write a slash in one as %2F)" if revision else ""
        raise CheckpointError(
            f"Cannot fetch {' or '.join(names)} from {repo}{at}: {reason} Check the name and the "
            f"network, or name the file: 'hf:{repo}/FILE'."
        ) from failure

    name, path = fetch(*([match["file"]] if match["file"] else _USUAL_FILES))
    if not name.endswith(_INDEX):
        return [path]
    try:
        shards = json.loads(path.read_bytes())["weight_map"].values()
        names = [str(PurePosixPath(name).parent / each) for each in sorted(set(shards))]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{name} of {repo} is no index of shards, which is JSON with a weight_map: {error!r}."
        ) from error
    return [fetch(each)[1] for each in names]
