"""The federated server's checkpoints. docs/internals/federated.md has the format.

Everything here blocks. Files of every released version must stay readable.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aiocomm._fast import Operand
from aiocomm.checkpoints import tensor_file
from aiocomm.checkpoints.directory import CheckpointDirectory
from aiocomm.checkpoints.errors import CheckpointError, DamagedError
from aiocomm.checkpoints.tensor_file import Array
from aiocomm.federated import wire
from aiocomm.federated.aggregation import Aggregate, Payload
from aiocomm.federated.log import log
from aiocomm.federated.rounds import JobState, Outcome, Party, PartyState

FORMAT = tensor_file.Format("aiocomm.federated", 1)

# A larger result is written once, and later checkpoints refer to the file that holds it.
_MOST_REWRITTEN_BYTES = 256 << 10


class MaskedSum(NamedTuple):
    """A secure round whose contributors are settled, and which remains to be unmasked."""

    attempt: bytes
    op: str
    outline: Payload
    contributors: tuple[int, ...]
    mask_keys: dict[int, bytes]
    """The public key for pairwise masks of each party that has shared its secrets."""
    is_all_wide: bool
    sections: list[Array]


class Checkpoint(NamedTuple):
    job: JobState
    masked_sum: MaskedSum | None = None


class Store:
    """A directory with one checkpoint, and the older files that this one refers to.

    There is no earlier checkpoint to fall back on. It would lack a result that parties hold.
    """

    def __init__(self, path: str | os.PathLike[str], world_size: int, is_secure: bool) -> None:
        self._directory = CheckpointDirectory(path, log)
        self._settings = {"world_size": world_size, "secure_aggregation": is_secure}
        self._files: dict[Outcome, str] = {}

    def open(self) -> Checkpoint | None:
        """Take the directory, and load its checkpoint if it has one."""
        return self._directory.open(self._read_or_refuse)

    def close(self) -> None:
        self._files = {}
        self._directory.close()

    def save(self, checkpoint: Checkpoint) -> None:
        job, masked = checkpoint
        outcomes = dict.fromkeys(filter(None, (job.latest, *job.closed)))
        files = {outcome: self._files[outcome] for outcome in outcomes if outcome in self._files}
        arrays: dict[str, Array] = {}
        signatures = {each: index for index, each in enumerate({o.signature for o in outcomes})}
        manifest = {
            "settings": self._settings,
            "job": job.job,
            "round": job.number,
            "parties": [_describe_party(rank, party) for rank, party in job.parties.items()],
            "signatures": list(signatures),
            "outcomes": [
                _describe_outcome(each, signatures[each.signature], files.get(each), arrays)
                for each in outcomes
            ],
            "remembered": [outcome.number for outcome in job.closed],
            "latest": job.latest and job.latest.number,
            "masked_sum": masked and _describe_masked_sum(masked, arrays),
        }
        with self._directory.drafting(keep=files.values()) as draft:
            tensor_file.write(draft, FORMAT, manifest, arrays)
        self._files = {each: files.get(each, draft.name) for each in outcomes if _is_large(each)}

    def _read_or_refuse(self, path: Path) -> Checkpoint:
        try:
            return self._read(path)
        except (DamagedError, FileNotFoundError) as error:
            raise CheckpointError(
                f"cannot resume from {path}, which is damaged ({error}). Restore the directory, or "
                "use an empty one to start a new job"
            ) from None

    def _read(self, path: Path) -> Checkpoint:
        with tensor_file.opening(path, FORMAT) as file:
            loaded = {path.name: file.load()}
            manifest = file.manifest
            if manifest["parties"] and manifest["settings"] != self._settings:
                raise CheckpointError(
                    f"{path} holds an unfinished job with {_in_words(manifest['settings'])}, and "
                    f"this server has {_in_words(self._settings)}; match them, or use an empty "
                    "directory"
                )

            def arrays_in(name: str | None) -> dict[str, Array]:
                name = name or path.name
                if name not in loaded:
                    with tensor_file.opening(path.with_name(name), FORMAT) as older:
                        loaded[name] = older.load()
                return loaded[name]

            outcomes = {}
            for entry in manifest["outcomes"]:
                outcome = _build_outcome(entry, manifest["signatures"], arrays_in)
                outcomes[outcome.number] = outcome
                if _is_large(outcome):
                    self._files[outcome] = entry["file"] or path.name
            job = JobState(
                manifest["job"],
                manifest["round"],
                {entry["rank"]: _build_party(entry) for entry in manifest["parties"]},
                [outcomes[number] for number in manifest["remembered"]],
                outcomes.get(manifest["latest"]),
            )
            masked = manifest["masked_sum"]
            return Checkpoint(job, masked and _build_masked_sum(masked, loaded[path.name]))


def _in_words(settings: dict[str, Any]) -> str:
    return " and ".join(f"{name}={value}" for name, value in settings.items())


def _is_large(outcome: Outcome) -> bool:
    return isinstance(outcome.result, Aggregate) and outcome.result.nbytes > _MOST_REWRITTEN_BYTES


def _describe_party(rank: int, party: Party) -> dict[str, Any]:
    return {
        "rank": rank,
        "session": party.session.hex(),
        "state": party.state.name,
        "offset": party.offset,
        "left_in_order": party.left_in_order,
    }


def _build_party(entry: dict[str, Any]) -> Party:
    session, state = bytes.fromhex(entry["session"]), PartyState[entry["state"]]
    return Party(session, state, entry["offset"], entry["left_in_order"])


def _describe_outcome(
    outcome: Outcome, signature: int, file: str | None, arrays: dict[str, Array]
) -> dict[str, Any]:
    """Return the manifest's entry. Unless `file` has the payloads, add them to `arrays`."""
    entry = {"round": outcome.number, "signature": signature, "contributors": outcome.contributors}
    if isinstance(outcome.result, Exception):
        return entry | {"error": wire.describe_error(outcome.result)}
    payloads = outcome.result.payloads
    if file is None:
        for index, payload in enumerate(payloads):
            arrays[f"{outcome.number}.{index}"] = _bytes_of(payload.contents)
    return entry | {"envelopes": [payload.envelope.hex() for payload in payloads], "file": file}


def _build_outcome(
    entry: dict[str, Any],
    signatures: list[list[str]],
    arrays_in: Callable[[str | None], dict[str, Array]],
) -> Outcome:
    number = entry["round"]
    result: Aggregate | Exception
    if "error" in entry:
        result = wire.build_error(*entry["error"])
    else:
        arrays = arrays_in(entry["file"])
        result = Aggregate(
            [
                Payload(bytes.fromhex(envelope), Operand(arrays[f"{number}.{index}"]))
                for index, envelope in enumerate(entry["envelopes"])
            ]
        )
    signature = tuple(signatures[entry["signature"]])
    return Outcome(number, signature, tuple(entry["contributors"]), result)


def _describe_masked_sum(masked: MaskedSum, arrays: dict[str, Array]) -> dict[str, Any]:
    arrays["masked.outline"] = _bytes_of(masked.outline.contents)
    arrays["masked.wide"], arrays["masked.narrow"] = masked.sections
    return {
        "attempt": masked.attempt.hex(),
        "op": masked.op,
        "envelope": masked.outline.envelope.hex(),
        "contributors": masked.contributors,
        "mask_keys": [[rank, key.hex()] for rank, key in masked.mask_keys.items()],
        "is_all_wide": masked.is_all_wide,
    }


def _build_masked_sum(entry: dict[str, Any], arrays: dict[str, Array]) -> MaskedSum:
    return MaskedSum(
        bytes.fromhex(entry["attempt"]),
        entry["op"],
        Payload(bytes.fromhex(entry["envelope"]), Operand(arrays["masked.outline"])),
        tuple(entry["contributors"]),
        {rank: bytes.fromhex(key) for rank, key in entry["mask_keys"]},
        entry["is_all_wide"],
        [arrays["masked.wide"], arrays["masked.narrow"]],
    )


def _bytes_of(contents: Operand) -> Array:
    is_viewable = contents.nbytes and contents.is_flat
    return np.frombuffer(memoryview(contents) if is_viewable else contents.tobytes(), np.uint8)
