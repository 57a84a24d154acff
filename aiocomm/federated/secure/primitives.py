"""Key agreement, authenticated encryption and the masks' generator, all from `cryptography`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from aiocomm.errors import ProtocolError
from aiocomm.federated.secure.numbers import Words, add_to

PUBLIC_KEY_BYTES = 32
SEAL_BYTES = 16

# Every derived key encrypts one message or makes one mask, so the nonce can be fixed.
_NONCE = bytes(12)
_PIECE_WORDS = 16 << 10
_ZEROS = memoryview(bytes(8 * _PIECE_WORDS))


class KeyPair:
    def __init__(self, private: bytes | None = None) -> None:
        self._key = (
            X25519PrivateKey.generate()
            if private is None
            else X25519PrivateKey.from_private_bytes(private)
        )
        self.private = self._key.private_bytes_raw()
        self.public = self._key.public_key().public_bytes_raw()

    def agree(self, public: bytes) -> bytes:
        try:
            return self._key.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError:
            raise ProtocolError("a party's public key is not a usable one") from None


def seal(agreed: bytes, attempt: bytes, sender: int, receiver: int, message: bytes) -> bytes:
    return _cipher_between(agreed, attempt, sender, receiver).encrypt(_NONCE, message, None)


def unseal(agreed: bytes, attempt: bytes, sender: int, receiver: int, sealed: bytes) -> bytes:
    try:
        return _cipher_between(agreed, attempt, sender, receiver).decrypt(_NONCE, sealed, None)
    except InvalidTag:
        raise ProtocolError(f"the shares from rank {sender} were changed on their way") from None


class Mask(NamedTuple):
    key: bytes
    is_negative: bool

    def negated(self) -> Mask:
        return Mask(self.key, not self.is_negative)


def self_mask(seed: bytes, attempt: bytes) -> Mask:
    return Mask(_derive(seed, attempt, "self mask"), False)


def pairwise_mask(agreed: bytes, attempt: bytes, rank: int, other: int) -> Mask:
    """The mask that `rank` adds. It cancels the one that `other` adds."""
    return Mask(_derive(agreed, attempt, "pairwise mask"), rank > other)


class MaskStream:
    """Adds masks to a vector, one part of it after another."""

    def __init__(self, masks: Iterable[Mask]) -> None:
        # Encrypting zeros with GCM gives AES's counter stream. OpenSSL has wider code for GCM than
        # for CTR, which more than pays for the tag that nobody reads.
        self._streams = [
            (Cipher(algorithms.AES(mask.key), modes.GCM(_NONCE)).encryptor(), mask.is_negative)
            for mask in masks
        ]
        self._scratch = np.empty(_PIECE_WORDS + 2, np.uint64)  # `update_into` wants a spare block.

    def add_to(self, words: Words, is_wide: bool) -> None:
        room = self._scratch.view(np.uint8).data
        for start in range(0, words.size, _PIECE_WORDS):
            piece = words[start : start + _PIECE_WORDS]
            zeros, mask = _ZEROS[: piece.nbytes], self._scratch[: piece.size]
            for stream, is_negative in self._streams:
                stream.update_into(zeros, room)
                add_to(piece, mask, is_wide, is_negative)


def _cipher_between(agreed: bytes, attempt: bytes, sender: int, receiver: int) -> AESGCM:
    return AESGCM(_derive(agreed, attempt, f"shares from {sender} to {receiver}"))


def _derive(secret: bytes, attempt: bytes, purpose: str) -> bytes:
    info = f"aiocomm.federated 2 {purpose}".encode()
    return HKDF(SHA256(), length=32, salt=attempt, info=info).derive(secret)
