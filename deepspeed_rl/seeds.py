"""Seeds that depend on what is being sampled, never on the rank or the order of arrival."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1
