"""The framing of an event file: a length, its checksum, a payload and its checksum."""

import struct
from collections.abc import Iterator


def _checksum(data: bytes) -> bytes:
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def _starts_a_record(content: bytes, at: int) -> bool:
    return content[at + 8 : at + 12] == _checksum(content[at : at + 8])


def records(content: bytes) -> Iterator[tuple[bytes, bytes | None]]:
    """Yield each stretch of the file, and its payload: None where it is cut short or damaged."""
    start = 0
    while start < len(content):
        if _starts_a_record(content, start):
            end = start + 16 + struct.unpack_from("<Q", content, start)[0]
            payload = content[start + 12 : end - 4]
            if content[end - 4 : end] == _checksum(payload):
                yield content[start:end], payload
                start = end
                continue
        end = _next_record(content, start + 1)
        yield content[start:end], None
        start = end


def _next_record(content: bytes, start: int) -> int:
    """A length is under 4 GB, so its upper half is zeros."""
    while (zeros := content.find(bytes(4), start + 4)) >= 0:
        if _starts_a_record(content, zeros - 4):
            return zeros - 4
        start = zeros - 3
    return len(content)
