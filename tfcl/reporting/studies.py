"""Finds the sets of `ltp` runs that Table 3 and Fig. 7 of "Looking through the past" compare."""

import json
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tfcl.reporting.groups import Group, Section, group_items
from tfcl.reporting.published import LTP_ABLATION_FLAGS

_PAPER_CYCLE_COUNT = 10


class LtpVariant(NamedTuple):
    """The values of `LTP_ABLATION_FLAGS`."""

    has_latent_matching: bool
    has_latent_distillation: bool
    cycle_count: int


def get_ltp_variant(group: Group) -> LtpVariant:
    return LtpVariant(*(group.first_run["settings"][flag] for flag in LTP_ABLATION_FLAGS.values()))


def find_ablations(section: Section) -> Iterator[list[Group]]:
    """Yields groups that differ only in their `LtpVariant`, if one of them lacks a latent loss.

    If a group has the paper's cycle count, other positive counts appear only in Fig. 7.
    """
    for groups in _find_groups_differing_in(section, LTP_ABLATION_FLAGS.values()):
        variants = list(map(get_ltp_variant, groups))
        if all(
            variant.has_latent_matching and variant.has_latent_distillation for variant in variants
        ):
            continue
        has_paper_count = any(variant.cycle_count == _PAPER_CYCLE_COUNT for variant in variants)
        yield [
            group
            for group, variant in zip(groups, variants, strict=True)
            if variant.cycle_count in (0, _PAPER_CYCLE_COUNT) or not has_paper_count
        ]


def find_cycle_studies(section: Section) -> Iterator[list[Group]]:
    """Yields lists of groups that differ only in `ltp_cycles`."""
    return _find_groups_differing_in(section, ["ltp_cycles"])


def _find_groups_differing_in(section: Section, flags: Collection[str]) -> Iterator[list[Group]]:
    """Yields lists of two or more `ltp` groups that differ only in `flags`."""

    def serialize_other_settings(group: Group) -> str:
        masked_settings = dict.fromkeys([*flags, "seed", "class_order"])
        settings = group.first_run["settings"] | masked_settings
        return json.dumps([settings, group.first_run["data_digest"]], sort_keys=True)

    ltp_groups = [group for group in section.groups if group.first_run["method"] == "ltp"]
    studies = group_items(sorted(ltp_groups, key=get_ltp_variant), serialize_other_settings)
    return (groups for groups in studies.values() if len(groups) > 1)
