"""The grid of experiments that each paper ran on each data set."""

from typing import Any, NamedTuple

from tfcl.methods import METHODS
from tfcl.methods.options import SCENARIOS

Case = dict[str, Any]  # Values of tfcl.main's flags that are set together.


class Grid(NamedTuple):
    """The default runs for one data set.

    Attributes:
        methods: The methods to run on every split.
        splits: The class splits.
        seed_count: The number of repetitions of each run.
        joint_case: The flags that put all the splits' classes in one task.
        extra_cases: By method, the additional runs of a paper's secondary tables and figures.
    """

    methods: tuple[str, ...]
    splits: tuple[str, ...]
    seed_count: int
    joint_case: Case
    extra_cases: dict[str, list[Case]]


PUBLISHED_SCENARIOS = {
    "er": ("constant", "weighted"),
    "dgr": SCENARIOS,
    "mir": ("constant", "weighted"),
}
_CLOSED_FORM_METHODS = ("mixture", "slda", "fecam", "ranpac")
_JOINT_CASE = {"split": "joint"}
_TABLE_3_CASES: list[Case] = [
    {"ltp_cycles": 0, "ltp_latent_distillation": False, "ltp_latent_matching": False},
    {"ltp_cycles": 0, "ltp_latent_distillation": False},
]
_FIGURE_7_CASES: list[Case] = [{"ltp_cycles": cycles} for cycles in (0, 5, 10, 20)]


def _create_first_paper_grid(splits: tuple[str, ...], joint_case: Case) -> Grid:
    methods = ("ar", "sft", "joint", "er", "dgr", "mir", "bir", *_CLOSED_FORM_METHODS)
    return Grid(methods, splits, 10, joint_case, {"ar": [joint_case]})


_FIRST_PAPER_GRID = _create_first_paper_grid(
    ("D7-1^3A", "D7-1^3B", "D5-1^5A", "D5-1^5B", "D2-2^4A", "D2-2^4B"), _JOINT_CASE
)
_SECOND_PAPER_GRID = Grid(
    ("sft", "joint", "ewc", "si", "lwf", "bir", "bir_si", "ltp", "ar", *_CLOSED_FORM_METHODS),
    ("T6", "T11", "T26"),
    3,
    _JOINT_CASE | {"extractor_classes": "0-49"},
    {},
)
_ABLATION_GRID = _SECOND_PAPER_GRID._replace(
    extra_cases={"ltp": [{"split": "T6", **case} for case in _TABLE_3_CASES + _FIGURE_7_CASES]}
)
PAPER_GRIDS = {
    **dict.fromkeys(("mnist", "fashion_mnist", "svhn", "cifar10"), _FIRST_PAPER_GRID),
    "emnist": _create_first_paper_grid(("D20-1^5A", "D20-1^5B"), {"split": "0-24"}),
    "cifar100": _ABLATION_GRID,
    "mini_imagenet": _SECOND_PAPER_GRID,
}
GRIDS = PAPER_GRIDS | {
    **dict.fromkeys(("svhn_small", "cifar10_small"), _FIRST_PAPER_GRID),
    "cifar100_small": _ABLATION_GRID,
    "mini_imagenet_small": _SECOND_PAPER_GRID._replace(
        methods=("sft", "joint", "ewc", "si", "lwf", "bir", "bir_si", "ltp", "mixture")
    ),
    **{
        f"{name}_{mode}": Grid(("sft", "er", "derpp", "er_ace"), (split,), 3, _JOINT_CASE, {})
        for name, split in (("cifar10", "B0-Inc2"), ("cifar100", "B0-Inc10"))
        for mode in ("online", "offline")
    },
    **{
        f"{name}_rich": PAPER_GRIDS[name]._replace(methods=_CLOSED_FORM_METHODS)
        for name in ("mnist", "fashion_mnist", "emnist", "cifar100")
    },
}
DEFAULT_GRID = Grid(tuple(METHODS), ("D7-1^3A",), 1, _JOINT_CASE, {})
