"""The published results, and the differences between a run and the papers' conditions.

published.csv transcribes Table II of "Adiabatic replay for continual learning" (paper 1) and
Tables 1 to 3 of "Looking through the past" by Khan et al. (paper 2).
"""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

from tfcl.data.readers.sources import LOCAL_COPY_PREFIX
from tfcl.experiment.run_directory import Results
from tfcl.experiment.settings import describe_protocol
from tfcl.extractors.options import DEFAULT_EPOCHS

LTP_ABLATION_FLAGS = {
    "match": "ltp_latent_matching",
    "distill": "ltp_latent_distillation",
    "cycles": "ltp_cycles",
}
_EMNIST_JOINT = ("emnist", "0-24")
_FEATURE_CAVEATS = {
    "extractor_pool": "pooled features",
    "extractor_blocks": "chosen blocks",
    "extractor_mirror": "mirrored",
    "extractor_adapter": "adapted",
}
_PAPER_EXTRACTORS = {
    "svhn": "supcon",
    "cifar10": "supcon",
    "cifar100": "resnet32",
    "mini_imagenet": "resnet18",
}


class PublishedValue(NamedTuple):
    metric: str
    value: float


@functools.cache
def _read_rows() -> list[dict[str, str]]:
    with Path(__file__).with_name("published.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def find_published_value(results: Results) -> PublishedValue | None:
    """Returns the paper's primary metric for a run with these settings, if there is one."""
    return next(map(PublishedValue._make, find_published_values(results).items()), None)


def find_published_values(results: Results, is_ablation: bool = False) -> dict[str, float]:
    """Returns the published values by metric name, or {} for a protocol that no paper used.

    Args:
        results: Those of a run.
        is_ablation: Whether the complete `ltp` is looked up in Table 3 of paper 2, whose value
            differs from that in Table 1.
    """
    settings = results["settings"]
    if describe_protocol(settings | {"views": 0}):  # The text of paper 2 describes views.
        return {}
    paper_cycle_count = 5 if results["split"] == "T26" else 10
    if settings["backbone"] or settings.get("ltp_cycles", 0) not in (0, paper_cycle_count):
        return {}
    dataset = results["dataset"]
    is_joint = results["method"] == "joint" or (dataset, results["split"]) == _EMNIST_JOINT
    split = "joint" if is_joint else results["split"]
    ablation = _format_ablation(results) or ("+".join(LTP_ABLATION_FLAGS) if is_ablation else "")
    for row in _read_rows():
        row_key = (row["dataset"], row["split"], row["method"], row["ablation"])
        # The splits A and B of paper 1 differ only in their class order.
        is_reordered = row["paper"] == "1" and settings["class_order"] is not None
        is_match = row_key == (dataset, split, results["method"], ablation) and not is_reordered
        if is_match and row["scenario"] in ("", results["scenario"]):
            values = {row["metric"]: row["accuracy"], "forgetting": row["forgetting"]}
            return {name: float(value) for name, value in values.items() if value}
    return {}


def _format_ablation(results: Results) -> str:
    """Returns the `ablation` column's value, which is empty unless `ltp` has a part disabled."""
    if results["method"] != "ltp":
        return ""
    enabled = [name for name, flag in LTP_ABLATION_FLAGS.items() if results["settings"][flag]]
    return "" if len(enabled) == len(LTP_ABLATION_FLAGS) else "+".join(enabled) or "none"


def list_caveats(results: Results) -> list[str]:
    """Returns a short description of each difference between a run and the papers' conditions."""
    settings = results["settings"]
    caveats = []
    if results["schedule_scale"] != 1:
        caveats.append(f"schedule ×{results['schedule_scale']:g}")
    if results["data"]["source"].startswith(LOCAL_COPY_PREFIX):
        caveats.append("stand-in data")
    if settings["validate"]:
        caveats.append("validation data")
    extractor = settings["extractor"]
    epoch_count = settings["extractor_epochs"]
    if extractor != _PAPER_EXTRACTORS.get(results["dataset"], "none") and not settings["backbone"]:
        caveats.append(f"extractor {extractor}")
    if epoch_count and epoch_count != DEFAULT_EPOCHS.get(extractor, epoch_count):
        caveats.append(f"{epoch_count} epochs of pre-training")
    if results.get("pretrained_on_later_classes"):
        caveats.append("pre-trained on later classes")
    if settings["backbone"]:
        caveats.append(f"backbone {settings['backbone']}")
    if settings["augment"]:
        caveats.append(f"augmented by {' and '.join(settings['augment'])}")
    return caveats + [caveat for name, caveat in _FEATURE_CAVEATS.items() if settings.get(name)]
