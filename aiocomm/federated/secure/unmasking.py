"""The server's arithmetic: it adds the masked vectors, and takes the masks off their sum.

Both are generators that do a short step at a time, so that the loop can run between them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from aiocomm._kernels.reduce import find_reduction
from aiocomm.federated.checkpoint import MaskedSum
from aiocomm.federated.secure import numbers, primitives, shamir, steps
from aiocomm.federated.secure.numbers import Array, Words
from aiocomm.federated.secure.primitives import KeyPair, Mask, MaskStream

_STEP_BYTES = 2 << 20
_BLOCK_BYTES = 256 << 10


def add_up(vectors: Sequence[Sequence[Words]]) -> Iterator[None]:
    """Add the other vectors to the first. Each is its wide section and its narrow one."""
    size = _block_bytes(len(vectors)) // 8
    for is_wide, sections in zip((True, False), zip(*vectors, strict=True), strict=True):
        for start in range(0, sections[0].size, size):
            total, *terms = (section[start : start + size] for section in sections)
            if is_wide:
                for term in terms:
                    numbers.add_to(total, term, is_wide)
            else:
                find_reduction(numbers.WORD, "sum").apply(total, [total, *terms])
            yield


def unmask(masked: MaskedSum, shares: Mapping[int, bytes], arrays: list[Array]) -> Iterator[None]:
    """Fill `arrays` with the result, given the shares that enough parties have revealed."""
    owners = sorted(masked.mask_keys)
    revealed = {
        holder: list(steps.records_in(data, shamir.SHARE_BYTES, owners).values())
        for holder, data in shares.items()
    }
    masks: list[Mask] = []
    for owner, secret in zip(owners, shamir.combine(revealed), strict=True):
        masks += _masks_left_by(owner, secret, masked)
        yield
    stream, size = MaskStream(mask.negated() for mask in masks), _block_bytes(len(masks))
    header = masked.sections[0][: 2 * numbers.HEADER_NUMBERS].copy()
    stream.add_to(header, is_wide=True)
    decoder = numbers.Decoder(masked.op, len(masked.contributors), header)

    sums = [masked.sections[0][header.size :], masked.sections[1]]
    targets = numbers.sections_of(list(map(numbers.real_numbers, arrays)), masked.is_all_wide)
    scratch = np.empty(size // 8, numbers.WORD)  # The sum stays as it is, for the checkpoints.
    for total, section in zip(sums, targets, strict=True):
        for whole, parts in section.blocks(size):
            words = scratch[: whole.stop - whole.start]
            words[:] = total[whole]
            stream.add_to(words, section.is_wide)
            for values, place in parts:
                decoder.decode(words[place], section.is_wide, values)
            yield


def _masks_left_by(owner: int, secret: bytes, masked: MaskedSum) -> list[Mask]:
    """A contributor leaves its self mask, and a drop-out the masks that it would have cancelled."""
    if owner in masked.contributors:
        return [primitives.self_mask(secret, masked.attempt)]
    keys = KeyPair(secret)
    return [
        primitives.pairwise_mask(keys.agree(masked.mask_keys[rank]), masked.attempt, rank, owner)
        for rank in masked.contributors
    ]


def _block_bytes(terms: int) -> int:
    return min(_BLOCK_BYTES, max(_STEP_BYTES // terms // 4096, 4) * 4096)
