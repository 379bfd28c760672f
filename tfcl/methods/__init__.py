"""The registry of methods. It does not import TensorFlow until a method class is requested."""

import contextlib
import functools
import importlib.metadata
import json
import math
import pkgutil
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from tfcl.common.errors import UserError, format_suggestion
from tfcl.extractors.options import ExtractorOptions
from tfcl.methods.closed_form import options as closed_form_options
from tfcl.methods.mixture.options import MixtureOptions
from tfcl.methods.options import BACKBONES, MethodOptions
from tfcl.methods.reference import options as reference_options
from tfcl.methods.regularized import options as regularized_options
from tfcl.methods.replay import options as replay_options
from tfcl.options import OptionError, Options, option

if TYPE_CHECKING:
    from tfcl.methods.base import Method
    from tfcl.methods.interfaces import BaseMethod

ENTRY_POINT_GROUP = "tfcl.methods"


class Entry(NamedTuple):
    method: type[Method[Any]] | str  # A class, or "module:Class" relative to this package.
    options: type[MethodOptions]


METHODS = {
    "ar": Entry("replay.ar:AdiabaticReplay", replay_options.AdiabaticReplayOptions),
    "mixture": Entry("mixture.method:AdiabaticMixture", MixtureOptions),
    "sft": Entry("reference.sft:FineTuning", reference_options.FineTuningOptions),
    "joint": Entry("reference.joint:JointTraining", reference_options.JointOptions),
    "er": Entry("replay.er:ExperienceReplay", replay_options.ExperienceReplayOptions),
    "derpp": Entry("replay.derpp:DarkExperienceReplay", replay_options.DarkReplayOptions),
    "er_ace": Entry("replay.er_ace:AsymmetricReplay", replay_options.BufferOptions),
    "agem": Entry("replay.agem:AveragedGEM", replay_options.BufferOptions),
    "icarl": Entry("replay.icarl:ExemplarMeans", replay_options.ExemplarOptions),
    "dgr": Entry("replay.dgr:GenerativeReplay", replay_options.GenerativeReplayOptions),
    "mir": Entry("replay.mir:InterferedRetrieval", replay_options.InterferedRetrievalOptions),
    "bir": Entry("replay.bir:BrainInspiredReplay", replay_options.BrainInspiredOptions),
    "bir_si": Entry("replay.bir_si:BrainInspiredReplaySI", replay_options.BrainInspiredSIOptions),
    "ltp": Entry("replay.ltp:LookingThroughThePast", replay_options.LookingThroughThePastOptions),
    "ewc": Entry(
        "regularized.ewc:ElasticWeightConsolidation", regularized_options.ElasticWeightOptions
    ),
    "si": Entry(
        "regularized.si:SynapticIntelligence", regularized_options.SynapticIntelligenceOptions
    ),
    "lwf": Entry(
        "regularized.lwf:LearningWithoutForgetting", regularized_options.WithoutForgettingOptions
    ),
    "ncm": Entry("closed_form.ncm:NearestClassMean", closed_form_options.ClosedFormOptions),
    "slda": Entry("closed_form.slda:StreamingLDA", closed_form_options.StreamingLDAOptions),
    "fecam": Entry("closed_form.fecam:FeCAM", closed_form_options.FeCAMOptions),
    "ranpac": Entry("closed_form.ranpac:RanPAC", closed_form_options.RanPACOptions),
}
_BUILT_IN_NAMES = frozenset(METHODS)


def register(
    name: str, method: type[Method[Any]], options: type[MethodOptions] = MethodOptions
) -> None:
    """Registers a method for `Learner` and the commands, replacing any plugin of the same `name`.

    Args:
        name: The value of `--method`, and the prefix of the method's flags.
        method: A subclass of `tfcl.methods.base.Method`.
        options: A subclass of `tfcl.methods.options.MethodOptions`.
    """
    from tfcl.methods.base import Method

    if name in _BUILT_IN_NAMES or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise UserError(
            f"Cannot register {name!r}: name must match [a-z][a-z0-9_]* and differ from the "
            "names of the built-in methods."
        )
    for parameter, value, base in (("method", method, Method), ("options", options, MethodOptions)):
        if not (isinstance(value, type) and issubclass(value, base)):
            raise UserError(
                f"Cannot register {name}: {parameter} must be a subclass of {base.__name__}, "
                f"but is {value!r}."
            )
    if reserved_names := sorted(COMMON_OPTION_NAMES & {*options.get_names()}):
        raise UserError(
            f"Cannot register {name}: the option name {reserved_names[0]} is reserved for a "
            "setting that every method has. Rename the option."
        )
    METHODS[name] = Entry(method, options)


@functools.cache
def load_installed_plugins() -> None:
    """Imports each entry point of the group `tfcl.methods`, and calls it if it is a function."""
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        if callable(loaded := entry_point.load()):
            loaded()


def get_method_class(name: str) -> type[BaseMethod[Any]]:
    method = METHODS[name].method
    return pkgutil.resolve_name(f"{__name__}.{method}") if isinstance(method, str) else method


class Training(Options):
    """The settings that every method has."""

    method: str = option("mixture", f"One of {', '.join(METHODS)}, or a plugin's method.")
    scenario: str | None = option(
        None,
        "Replay scenario: constant, balanced or weighted. Default: balanced for dgr, "
        "weighted for bir, bir_si and ltp, else constant.",
    )
    schedule_scale: float = option(
        1.0, "Multiplies the method's training lengths; 1 is the paper's.", above=0, high=1000
    )
    backbone: str | None = option(
        None,
        f"A classifier's network for images, trained end to end: {', '.join(BACKBONES)}.",
        choices=tuple(BACKBONES),
    )
    augment: tuple[str, ...] = option(
        (),
        "Augments a classifier's new and replayed images in every step: shift (by up to four "
        "pixels), flip.",
        choices=("shift", "flip"),
    )
    class_prior: str = option(
        "auto",
        "The mixture's prior: uniform, empirical, or probabilities by label as JSON. "
        "auto is empirical for tables, else uniform.",
    )
    seed: int = option(0, "Seed of the method.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method not in METHODS:
            raise OptionError(
                "method",
                f"must be one of {', '.join(METHODS)}, but is {self.method!r}. For a custom "
                "method, pass --plugins or call tfcl.register."
                f"{format_suggestion(self.method, METHODS)}",
            )
        self.get_prior_by_label()
        if self.class_prior != "auto" and not METHODS[self.method].options.reads_columns:
            raise OptionError(
                "class_prior", f"is for the mixture, but the method is {self.method}."
            )
        for name in ("backbone", "augment"):
            if getattr(self, name) and not METHODS[self.method].options.takes_backbone:
                names = (key for key, entry in METHODS.items() if entry.options.takes_backbone)
                raise OptionError(name, f"is for {', '.join(names)}, not for {self.method}.")
        scenarios = METHODS[self.method].options.scenarios
        object.__setattr__(self, "scenario", self.scenario or scenarios[0])
        if self.scenario not in scenarios:
            raise OptionError(
                "scenario",
                f"is {self.scenario}, which {self.method} does not have. "
                f"Choose {' or '.join(scenarios)}.",
            )

    def get_prior_by_label(self) -> dict[str, float] | None:
        """Returns `class_prior` if it lists probabilities, with each label as its text."""
        if self.class_prior in ("auto", "uniform", "empirical"):
            return None
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            prior = {label: float(value) for label, value in json.loads(self.class_prior).items()}
            if all(0 <= value < math.inf for value in prior.values()) and any(prior.values()):
                return prior
        raise OptionError(
            "class_prior",
            "must be auto, uniform, empirical, or non-negative probabilities by label as in "
            f'{{"cat": 0.9, "dog": 0.1}}, but is {self.class_prior!r}.',
        )


COMMON_OPTION_NAMES = frozenset((*Training.get_names(), *ExtractorOptions.get_names()))
