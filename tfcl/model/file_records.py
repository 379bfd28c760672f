"""Recognizes a file that was learned before within a later one, without a digest of any row."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tfcl.common.progress import logger
from tfcl.data.dataset import MIN_DIGESTED_SAMPLES
from tfcl.data.samples import mix_bits

_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2**64.
_MIN_DISTINCT_ROWS = 20  # A sequence with fewer may recur in an unrelated file.
_END_ROWS = 10
_MAX_SEARCHED_OFFSETS = 2**21


class ClassPart(NamedTuple):
    """The rows of one class in a file. The digest is empty if they could be guessed from it."""

    class_id: int
    row_count: int
    digest: str


class RowSequence:
    """Digests any range of a sequence of rows in constant time, by a polynomial rolling hash."""

    def __init__(self, row_hashes: np.ndarray, salt: str = "") -> None:
        count = len(row_hashes)
        powers = np.cumprod(np.full(count, _BASE, np.uint64))
        self._sums = np.concatenate(
            [np.zeros(1, np.uint64), np.cumsum(mix_bits(row_hashes) * powers)]
        )
        self._inverse_powers = np.cumprod(np.full(count, pow(_BASE, -1, 2**64), np.uint64))
        self._salt = salt.encode(errors="replace")

    def compute_digests(self, offsets: np.ndarray, row_count: int) -> list[str]:
        """Returns the digest of the `row_count` rows at each offset."""
        hashes = (self._sums[offsets + row_count] - self._sums[offsets]) * self._inverse_powers[
            offsets
        ]
        salt = self._salt if row_count < MIN_DIGESTED_SAMPLES else b""
        # A one-way function, or the hashes of two versions of a file would give the added row's.
        return [
            hashlib.blake2s(value.to_bytes(8) + salt, digest_size=8).hexdigest()
            for value in hashes.tolist()
        ]

    def compute_digest(self, offset: int, row_count: int) -> str:
        return self.compute_digests(np.array([offset]), row_count)[0]


@dataclasses.dataclass(frozen=True)
class FileRecord:
    """A file that was learned.

    Attributes:
        digest: Of its rows in order, without their labels. Empty once a class is forgotten.
        is_distinctive: Whether its rows are too varied to recur by chance.
        end_digests: Of its first and its last `_END_ROWS` rows, if those are distinctive. They
            locate a file that has been edited in between.
    """

    row_count: int
    digest: str
    is_distinctive: bool
    parts: tuple[ClassPart, ...]
    end_digests: tuple[str, ...] = ()

    @classmethod
    def from_rows(cls, row_hashes: np.ndarray, class_ids: np.ndarray, file_stamp: str) -> Self:
        """`file_stamp` is not stored, and must be unguessable. It salts a tiny file's digest."""
        row_count = len(row_hashes)
        sequence = RowSequence(row_hashes, file_stamp)
        is_distinctive = len(np.unique(row_hashes[:10_000])) >= _MIN_DISTINCT_ROWS
        ends = np.append(row_hashes[:_END_ROWS], row_hashes[-_END_ROWS:])
        end_digests = []
        if len(np.unique(ends)) > 1.5 * _END_ROWS:
            end_digests = sequence.compute_digests(np.array([0, row_count - _END_ROWS]), _END_ROWS)
        return cls(
            row_count,
            sequence.compute_digest(0, row_count),
            is_distinctive,
            _compute_parts(row_hashes, class_ids),
            tuple(end_digests),
        )

    def to_config(self) -> dict[str, Any]:
        parts = [list(part) for part in self.parts]
        return {
            "rows": self.row_count,
            "digest": self.digest,
            "distinctive": self.is_distinctive,
            "classes": parts,
            "ends": list(self.end_digests),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        parts = tuple(map(ClassPart._make, config["classes"]))
        return cls(
            config["rows"], config["digest"], config["distinctive"], parts, tuple(config["ends"])
        )

    def map_classes(self, target_ids: np.ndarray) -> Self | None:
        """Renumbers the classes. Of one whose target is −1, nothing is kept."""
        parts = [part._replace(class_id=int(target_ids[part.class_id])) for part in self.parts]
        kept = tuple(part for part in parts if part.class_id >= 0)
        if len(kept) == len(parts):
            return dataclasses.replace(self, parts=kept)
        row_count = sum(part.row_count for part in kept)
        return type(self)(row_count, "", self.is_distinctive, kept) if kept else None


def find_learned_rows(
    records: Iterable[FileRecord], row_hashes: np.ndarray, class_ids: np.ndarray, file_stamp: str
) -> tuple[np.ndarray, bool]:
    """Finds the earlier files that a file contains.

    Args:
        records: Newest first.
        row_hashes: uint64 [rows], of the file's rows without their labels.
        class_ids: [rows]. A label that the model lacks has an id beyond its classes.
        file_stamp: As in `FileRecord.from_rows`.

    Returns:
        [rows] booleans, and whether some of those rows had other labels when they were learned.
    """
    is_learned = np.zeros(len(row_hashes), bool)
    has_changed_labels = False
    sequence = RowSequence(row_hashes, file_stamp)
    remaining_budget = _MAX_SEARCHED_OFFSETS
    unmatched_records = []
    for record in records:
        if not record.digest:
            is_learned |= _match_parts(record, row_hashes, class_ids)
            continue
        last_offset = len(row_hashes) - record.row_count
        offsets = np.array([0, last_offset] * (last_offset >= 0), int)
        digests = sequence.compute_digests(offsets, record.row_count)
        if (
            record.digest not in digests
            and record.is_distinctive
            and 0 < last_offset < remaining_budget
        ):
            remaining_budget -= last_offset
            offsets = np.arange(last_offset)
            digests = sequence.compute_digests(offsets, record.row_count)
        if record.digest not in digests:
            unmatched_records.append(record)
            continue
        offset = offsets[digests.index(record.digest)]
        rows = slice(offset, offset + record.row_count)
        if not is_learned[rows].all():
            parts = _compute_parts(row_hashes[rows], class_ids[rows])
            is_same = sorted(parts) == sorted(record.parts)
            is_renamed = sorted(p[1:] for p in parts) == sorted(p[1:] for p in record.parts)
            if is_same or record.is_distinctive or (is_renamed and len(parts) > 1):
                is_learned[rows] = True
                has_changed_labels |= not is_same
    for record in unmatched_records:
        is_learned |= _match_edited(record, sequence, row_hashes, class_ids, is_learned)
    return is_learned, has_changed_labels


def _match_edited(
    record: FileRecord,
    sequence: RowSequence,
    row_hashes: np.ndarray,
    class_ids: np.ndarray,
    is_learned: np.ndarray,
) -> np.ndarray:
    """Returns [rows] booleans for a file that starts or ends as the record's does, but differs.

    Each class may have grown, or rows between the record's first and last ones may have been
    changed or deleted.
    """
    is_matched = np.zeros(len(row_hashes), bool)
    last_offset = len(row_hashes) - _END_ROWS
    if not record.end_digests or last_offset < 0 or is_learned.any():
        return is_matched
    head_digest, tail_digest = record.end_digests
    span = min(record.row_count - _END_ROWS, last_offset)
    if sequence.compute_digest(0, _END_ROWS) == head_digest:
        offsets, other_digest = np.arange(span + 1), tail_digest
    elif sequence.compute_digest(last_offset, _END_ROWS) == tail_digest:
        offsets, other_digest = last_offset - np.arange(span + 1), head_digest
    else:
        return is_matched
    digests = sequence.compute_digests(offsets, _END_ROWS)
    if other_digest not in digests:
        return _match_parts(record, row_hashes, class_ids)
    start, end = sorted((offsets[0], offsets[digests.index(other_digest)]))
    is_matched[start : end + _END_ROWS] = True
    logger.warning(
        "%d rows begin and end as a learned file did, but some between have changed. All are "
        "skipped. To learn a change, remove the old row (tfcl edit --remove) and learn the new "
        "one.",
        is_matched.sum(),
    )
    return is_matched


def _group_rows(class_ids: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(class_ids, kind="stable")
    distinct_ids, starts = np.unique(class_ids[order], return_index=True)
    return dict(zip(distinct_ids.tolist(), np.split(order, starts[1:]), strict=True))


def _compute_parts(row_hashes: np.ndarray, class_ids: np.ndarray) -> tuple[ClassPart, ...]:
    return tuple(
        ClassPart(class_id, len(rows), _digest_part(row_hashes[rows]))
        for class_id, rows in _group_rows(class_ids).items()
    )


def _digest_part(row_hashes: np.ndarray) -> str:
    if len(row_hashes) < MIN_DIGESTED_SAMPLES:
        return ""
    return hashlib.blake2s(row_hashes.tobytes(), digest_size=8).hexdigest()


def _match_parts(record: FileRecord, row_hashes: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
    """Returns [rows] booleans, if all of the record's classes start, or all end, a file's."""
    is_learned = np.zeros(len(row_hashes), bool)
    groups = _group_rows(class_ids)
    row_counts = {part.row_count for part in record.parts if part.digest}
    for direction in (1, -1) if row_counts else ():
        ends = [rows[::direction][:n][::direction] for rows in groups.values() for n in row_counts]
        rows_by_digest = {_digest_part(row_hashes[rows]): rows for rows in ends}
        if all(part.digest in rows_by_digest for part in record.parts if part.digest):
            for class_id, row_count, digest in record.parts:
                small_part = groups.get(class_id, np.zeros(0, int))[::direction][:row_count]
                is_learned[rows_by_digest[digest] if digest else small_part] = True
            break
    return is_learned
