"""Short hashes that name things in the cache."""

import hashlib


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def key_of(*facts: object) -> str:
    """A name that changes with any of `facts`, whose reprs must be the same in every process."""
    return checksum(repr(facts).encode())
