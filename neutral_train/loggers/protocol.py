"""tensorboardX, which is slow to import. Whoever needs it imports this module first."""

from neutral_train.utils.import_hooks import import_without

# It would spend seconds on loading PyTorch, only to name a type in its annotations.
import_without("tensorboardX", "torch")

from google.protobuf.message import DecodeError  # noqa: E402
from tensorboardX.proto.event_pb2 import Event as Event  # noqa: E402


def event_in(payload: bytes | None) -> Event | None:
    try:
        return Event.FromString(payload) if payload else None
    except DecodeError:
        return None
