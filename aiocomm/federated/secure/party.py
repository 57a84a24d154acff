"""A party's side of a secure round: its secrets, and what it will and will not reveal."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterator
from typing import Any

from aiocomm._fast import Operand
from aiocomm.core.worker import Endpoint
from aiocomm.errors import ProtocolError
from aiocomm.federated import wire
from aiocomm.federated.secure import primitives, rules, shamir, steps
from aiocomm.federated.secure.numbers import Encoder
from aiocomm.federated.secure.primitives import PUBLIC_KEY_BYTES, KeyPair, MaskStream
from aiocomm.federated.secure.shamir import SHARE_BYTES
from aiocomm.federated.secure.steps import Prompt


class Secrets:
    """One party's part in one attempt, without I/O. Its methods are the steps, in order.

    A prompt may come again after a reconnection. It then gets the same reply, and a different
    prompt for the same step is refused.
    """

    def __init__(self, attempt: bytes, rank: int, world_size: int, needs_all_wide: bool) -> None:
        self.attempt = attempt
        self.is_all_wide = needs_all_wide
        self.has_masked = False
        self._rank, self._world_size = rank, world_size
        self._sealing, self._masking = KeyPair(), KeyPair()
        self._seed = secrets.token_bytes(shamir.SECRET_BYTES)
        self._mask_keys: dict[int, bytes] = {}
        self._agreed: dict[int, bytes] = {}
        self._held: dict[int, bytes] = {}  # by owner: a share of its seed, and one of its mask key
        self._replied: dict[str, tuple[Prompt, bytes]] = {}

    @property
    def has_revealed(self) -> bool:
        return steps.UNMASK in self._replied

    def advertise(self) -> bytes:
        return self._sealing.public + self._masking.public

    def share(self, prompt: Prompt) -> bytes:
        """Split both secrets among the parties that have advertised, and seal their shares."""
        if steps.SHARE in self._replied:
            return self._repeat(prompt)
        self._check_ranks(prompt, range(self._world_size))
        keys = steps.records_in(prompt.data, steps.KEYS_BYTES, prompt.ranks)
        self._mask_keys = {rank: pair[PUBLIC_KEY_BYTES:] for rank, pair in keys.items()}
        distinct = {*self._mask_keys.values(), *(pair[:PUBLIC_KEY_BYTES] for pair in keys.values())}
        if keys[self._rank] != self.advertise() or len(distinct) != 2 * len(keys):
            raise ProtocolError("the server passed on a wrong or repeated public key")
        threshold = rules.threshold(self._world_size)
        of_seed = shamir.split(self._seed, threshold, prompt.ranks)
        of_key = shamir.split(self._masking.private, threshold, prompt.ranks)
        self._held[self._rank] = of_seed[self._rank] + of_key[self._rank]
        sealed = []
        for other in steps.without(prompt.ranks, self._rank):
            agreed = self._agreed[other] = self._sealing.agree(keys[other][:PUBLIC_KEY_BYTES])
            message = of_seed[other] + of_key[other] + bytes([self.is_all_wide])
            sealed.append(primitives.seal(agreed, self.attempt, self._rank, other, message))
        return self._remember(prompt, b"".join(sealed))

    def mask(self, prompt: Prompt) -> MaskStream:
        """Keep the others' shares, and return the masks. They are given out only once."""
        assert not self.has_masked
        self._check_ranks(prompt, self._mask_keys)
        others = steps.without(prompt.ranks, self._rank)
        masks = [primitives.self_mask(self._seed, self.attempt)]
        for other, sealed in steps.records_in(prompt.data, steps.SEALED_BYTES, others).items():
            message = primitives.unseal(
                self._agreed[other], self.attempt, other, self._rank, sealed
            )
            self._held[other] = message[:-1]
            self.is_all_wide |= bool(message[-1])
            agreed = self._masking.agree(self._mask_keys[other])
            masks.append(primitives.pairwise_mask(agreed, self.attempt, self._rank, other))
        self.has_masked = True
        return MaskStream(masks)

    def unmask(self, prompt: Prompt) -> bytes:
        """Reveal a share of each contributor's seed, and of each other party's mask key."""
        if self.has_revealed:
            return self._repeat(prompt)
        self._check_ranks(prompt, self._held if self.has_masked else ())
        contributors = set(prompt.ranks)
        revealed = [
            shares[:SHARE_BYTES] if owner in contributors else shares[SHARE_BYTES:]
            for owner, shares in sorted(self._held.items())
        ]
        return self._remember(prompt, b"".join(revealed))

    def _check_ranks(self, prompt: Prompt, earlier: Collection[int]) -> None:
        ranks, fewest = prompt.ranks, rules.fewest_contributors(self._world_size)
        if not (
            all(type(rank) is int and rank in earlier for rank in ranks)
            and list(ranks) == sorted(set(ranks))
            and self._rank in ranks
        ):
            raise ProtocolError(f"the server named the wrong parties at the {prompt.step} step")
        if len(ranks) < fewest:
            raise ProtocolError(
                f"the server asked this party to {prompt.step} for {len(ranks)} parties; with "
                f"fewer than {fewest}, the result would say too much about each"
            )

    def _remember(self, prompt: Prompt, reply: bytes) -> bytes:
        self._replied[prompt.step] = prompt, reply
        return reply

    def _repeat(self, prompt: Prompt) -> bytes:
        earlier, reply = self._replied[prompt.step]
        if prompt != earlier:
            raise ProtocolError(f"the server asked this party to {prompt.step} in two ways")
        return reply


class Contribution:
    """Replies to the server's prompts for one call, across attempts and reconnections."""

    def __init__(self, encoder: Encoder, rank: int, world_size: int) -> None:
        self._encoder = encoder
        self._rank, self._world_size = rank, world_size
        self._secrets: Secrets | None = None

    async def reply(self, endpoint: Endpoint, head: list[Any]) -> None:
        match head:
            case ["prompt", str() as step, bytes() as attempt, list() as ranks, listed]:
                most = self._world_size * steps.SEALED_BYTES
                data = await steps.receive_bytes(endpoint, listed, most)
                prompt = Prompt(step, attempt, tuple(ranks), data)
            case _:
                raise ProtocolError("the server's prompt is not in the federated protocol")
        own = self._secrets_for(prompt)
        if own is None or (step == steps.MASK and own.has_masked):
            # A vector that broke off is not masked again: its arrays might have changed since.
            await wire.send(endpoint, ["absent"])
        elif step == steps.MASK:
            masks = own.mask(prompt)
            await wire.send(endpoint, ["masked", own.is_all_wide])
            chunks = self._masked_chunks(masks, own.is_all_wide, steps.block_bytes(endpoint))
            await wire.send_as_made(endpoint, chunks)
        else:
            await steps.send_bytes(endpoint, ["reply"], _reply_to(prompt, own))

    def _secrets_for(self, prompt: Prompt) -> Secrets | None:
        if self._secrets is not None and self._secrets.attempt == prompt.attempt:
            return self._secrets
        if prompt.step != steps.ADVERTISE:
            return None
        if self._secrets is not None and self._secrets.has_revealed:
            raise ProtocolError(
                "the server began a round again that this party has helped to unmask, and two "
                "results could reveal an input; was it restarted from an old checkpoint?"
            )
        wide = self._encoder.needs_all_wide
        self._secrets = Secrets(prompt.attempt, self._rank, self._world_size, wide)
        return self._secrets

    def _masked_chunks(self, masks: MaskStream, is_all_wide: bool, size: int) -> Iterator[Operand]:
        for words, is_wide in self._encoder.blocks(is_all_wide, size):
            masks.add_to(words, is_wide)
            yield Operand(words)


def _reply_to(prompt: Prompt, own: Secrets) -> bytes:
    match prompt.step:
        case steps.ADVERTISE:
            return own.advertise()
        case steps.SHARE:
            return own.share(prompt)
        case steps.UNMASK:
            return own.unmask(prompt)
    raise ProtocolError("the server's prompt is not in the federated protocol")
