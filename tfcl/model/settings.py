"""All the settings of a model."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Self

from tfcl.extractors.options import ExtractorOptions
from tfcl.methods import COMMON_OPTION_NAMES, METHODS, Training
from tfcl.methods.options import MethodOptions
from tfcl.options import compute_digest


@dataclasses.dataclass(frozen=True)
class Settings:
    training: Training
    extractor: ExtractorOptions
    options: MethodOptions

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Takes one flat mapping, in which the method's options have no prefix."""
        if not isinstance(prior := keywords.get("class_prior", ""), str):
            text = format_prior(prior) if isinstance(prior, Mapping) else repr(prior)
            keywords = {**keywords, "class_prior": text}

        def create_group(options_type: Any) -> Any:
            names = options_type.get_names()
            return options_type(**{name: keywords[name] for name in names if name in keywords})

        training = create_group(Training)
        method_keywords = {k: v for k, v in keywords.items() if k not in COMMON_OPTION_NAMES}
        options = METHODS[training.method].options.from_dict(method_keywords)
        return cls(training, create_group(ExtractorOptions), options)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Returns every setting, by group, as it is stored."""
        return {name: group.to_dict() for name, group in vars(self).items()}

    def get_non_defaults(self) -> dict[str, Any]:
        """Returns the keywords that lead to these settings from the defaults."""
        return (
            self.training.get_non_defaults()
            | self.extractor.get_non_defaults()
            | self.options.get_non_defaults()
        )

    def compute_digest(self) -> str:
        """Omits defaults, so that the digest is unchanged when a release adds an option."""
        return compute_digest(self.get_non_defaults())


def format_prior(prior: Mapping[Any, Any]) -> str:
    """Returns probabilities by label as a value of `Training.class_prior`."""
    return json.dumps({str(label): value for label, value in prior.items()}, default=float)
