"""Spreads the checkpoints of a job over another number of servers, a few megabytes at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import math
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aiocomm.arrays import placeholder
from aiocomm.checkpoints import tensor_file
from aiocomm.checkpoints.directory import CheckpointDirectory
from aiocomm.checkpoints.errors import CheckpointError, DamagedError
from aiocomm.checkpoints.tensor_file import TensorFile
from aiocomm.paramserver import checkpoint
from aiocomm.paramserver.layout import Layout
from aiocomm.paramserver.shard import Part, Shard, ShardId

log = logging.getLogger("aiocomm.paramserver")

_PIECE = 1 << 19


class _Source(NamedTuple):
    folder: Path
    file: TensorFile
    shard: Shard


class _Share(NamedTuple):
    """A part of a parameter, and where its tensors are."""

    part: Part
    file: TensorFile
    prefix: str

    @property
    def span(self) -> range:
        """The places of its elements in the whole parameter."""
        start = self.part.first_row * math.prod(self.part.shape[1:])
        return range(start, start + self.part.values.size)


def reshard(source_folders: Sequence[Path], target_folders: Sequence[Path]) -> None:
    """Write one checkpoint in each target, for servers that are listed in that order.

    Raises:
        CheckpointError: The sources are not one whole job, or a target cannot be used. Then no
            target has got a checkpoint.
    """
    _check_apart(source_folders, target_folders)
    with contextlib.ExitStack() as stack:
        sources = [stack.enter_context(_opening(folder)) for folder in source_folders]
        sources.sort(key=lambda source: source.shard.id)
        _check_one_whole_job(sources)
        parameters = _find_shares(sources)
        targets = [CheckpointDirectory(folder, log) for folder in target_folders]
        for target in targets:
            stack.callback(target.close)
            target.take()
            if target.numbered(with_damaged=True):
                raise CheckpointError(
                    f"{target.path} has checkpoints already; choose a new or an empty folder"
                )
        for source in sources:
            with _blaming(source.folder):
                source.file.verify()
        try:
            _write(targets, parameters, _merge_records(sources))
        except BaseException:
            for target in targets:
                for path in target.numbered().values():
                    path.unlink()
            raise


def _check_apart(sources: Sequence[Path], targets: Sequence[Path]) -> None:
    for one, other in itertools.combinations([*sources, *targets], 2):
        if one.resolve() == other.resolve():
            raise CheckpointError(f"{other} is named twice; each server has a folder of its own")
    for source, target in itertools.product(sources, targets):
        if target.resolve().is_relative_to(source.resolve()):
            raise CheckpointError(f"{target} is inside {source}, which must not change")


@contextlib.contextmanager
def _opening(folder: Path) -> Iterator[_Source]:
    with contextlib.ExitStack() as stack:
        directory = CheckpointDirectory(folder, log)
        stack.callback(directory.close)
        directory.borrow()
        if not (paths := list(directory.numbered().values())):
            raise CheckpointError(f"{folder} has no checkpoint")
        with _blaming(folder), contextlib.ExitStack() as parsing:
            file = parsing.enter_context(tensor_file.opening(paths[-1], checkpoint.FORMAT))
            source = _Source(folder, file, checkpoint.read_outline(file))
            # It is closed apart from the block's errors, which it would take for damage.
            stack.callback(parsing.pop_all().close)
        yield source


@contextlib.contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise CheckpointError(
            f"the newest checkpoint in {folder} is damaged ({error}). To go back to the one "
            "before, start and stop a server there"
        ) from None
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot read {folder}: {error}") from None


def _check_one_whole_job(sources: Sequence[_Source]) -> None:
    first = sources[0]
    for one, other in itertools.pairwise(sources):
        if (one.shard.job, one.shard.id.servers) != (other.shard.job, other.shard.id.servers):
            raise CheckpointError(f"{one.folder} and {other.folder} belong to different jobs")
    for one, other in itertools.pairwise(sources):
        if one.shard.id == other.shard.id:
            raise CheckpointError(f"{one.folder} and {other.folder} are both server {one.shard.id}")
    present, servers = {source.shard.id for source in sources}, first.shard.id.servers
    for shard_id in (ShardId(position, servers) for position in range(servers)):
        if shard_id not in present:
            raise CheckpointError(
                f"the set is incomplete: the folder of server {shard_id} is missing"
            )
    if not first.shard.committed:
        raise CheckpointError(f"the job in {first.folder} never finished initializing")


def _find_shares(sources: Sequence[_Source]) -> dict[str, list[_Share]]:
    parameters: dict[str, list[_Share]] = {}
    for _, file, shard in sources:
        for name, prefix in checkpoint.key_prefixes(shard).items():
            parameters.setdefault(name, []).append(_Share(shard.parts[name], file, prefix))
    for name, shares in parameters.items():
        shares.sort(key=lambda share: share.part.first_row)
        kinds = {(part.shape, part.values.dtype, part.optimizer) for part, _, _ in shares}
        starts = [*(share.span.start for share in shares), math.prod(shares[0].part.shape)]
        if len(kinds) > 1 or starts != [0, *(share.span.stop for share in shares)]:
            raise CheckpointError(f"the parts of {name!r} in these folders do not make one whole")
        if len(steps := {share.part.steps for share in shares}) > 1:
            log.warning(
                "the parts of %r have taken from %d to %d steps, as after a server's crash; "
                "each row keeps its values, and the count goes on from the highest",
                *(name, min(steps), max(steps)),
            )
    return parameters


def _merge_records(sources: Sequence[_Source]) -> list[tuple[int, int]]:
    """Take each client's highest number, so that no gradient can be applied a second time."""
    numbers: dict[int, int] = {}
    newest_first = (reversed(source.shard.applied.pairs()) for source in sources)
    for client, number in filter(None, itertools.chain(*itertools.zip_longest(*newest_first))):
        numbers[client] = max(number, numbers.get(client, 0))
    return list(reversed(numbers.items()))


def _plan(parameters: dict[str, list[_Share]], servers: int) -> list[Shard]:
    # The job is a new one, so that its folders and clients cannot be mixed with the old one's.
    job = secrets.token_hex(16)
    shards = [Shard(job, ShardId(position, servers), True) for position in range(servers)]
    for name, shares in parameters.items():
        model = max((share.part for share in shares), key=lambda part: part.steps)
        whole = placeholder(model.shape, model.values.dtype)
        for piece, values in Layout.plan(name, whole, servers).cut(whole):
            state = {
                role: placeholder(values.shape, old.dtype) for role, old in model.state.items()
            }
            shards[piece.server].parts[name] = dataclasses.replace(
                model, first_row=piece.start, values=values, state=state
            )
    return shards


def _write(
    targets: Sequence[CheckpointDirectory],
    parameters: dict[str, list[_Share]],
    applied: Sequence[tuple[int, int]],
) -> None:
    # No draft becomes a checkpoint until all are written.
    with contextlib.ExitStack() as drafts:
        for target, shard in zip(targets, _plan(parameters, len(targets)), strict=True):
            path = drafts.enter_context(target.drafting())
            with checkpoint.creating(path, shard, applied) as file:
                for name, prefix in checkpoint.key_prefixes(shard).items():
                    for share in parameters[name]:
                        _copy_overlap(share, _Share(shard.parts[name], file, prefix))


def _copy_overlap(old: _Share, new: _Share) -> None:
    low, high = max(old.span.start, new.span.start), min(old.span.stop, new.span.stop)
    for role, array in old.part.arrays().items():
        for start in range(low, high, _PIECE):
            piece = np.empty(min(_PIECE, high - start), array.dtype)
            old.file.read(old.prefix + role, start - old.span.start, piece)
            new.file.write(new.prefix + role, start - new.span.start, piece)
