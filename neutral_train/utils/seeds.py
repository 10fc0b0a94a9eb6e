"""Seeds derived from other numbers, and the one that the user chose."""

import hashlib

# What `set_random_seed` was last told. A seed that it picked by itself is not listed.
chosen: dict[str, int] = {}
was_set = False


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` to a 32-bit seed.

    Adding would not do: MXNet's stream for seed s + 1 is the stream for s, shifted.
    """
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")
