"""The options that select an extractor and configure its pre-training."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Self

from tfcl.common.progress import logger
from tfcl.data.samples import Samples
from tfcl.options import OptionError, Options, option

DEFAULT_EPOCHS = {"supcon": 256, "supcon_small": 30, "resnet32": 200, "resnet18": 200}
PHOTO_BACKBONE = "hf://facebook/dinov2-small"
# The first is the more accurate, and the second aligns far more languages.
TEXT_ENCODER = (
    "hf://ibm-granite/granite-embedding-107m-multilingual,"
    "hf://sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
)
_ADAPTER_EPOCHS = 5
FIRST_TASK = "first_task"
CONTRASTIVE_EXTRACTORS = ("supcon", "supcon_small")
_MAX_RAW_IMAGE_SIZE = 64  # Up to this --image_size, `auto` selects no backbone.
# The width of each stage, and the number of blocks per stage.
RESNETS = {"resnet32": ((16, 32, 64), 5), "resnet18": ((64, 128, 256, 512), 2)}


class ExtractorOptions(Options):
    extractor: str = option(
        "none",
        "none, auto (a backbone for photos), patches, supcon, supcon_small, resnet32, resnet18, "
        "a preset such as hf://timm/resnet18.a1_in1k, or a .keras file. learn's default is auto.",
    )
    extractor_epochs: int | None = option(
        None,
        "Epochs of pre-training. Default: 256 for supcon, 30 for supcon_small, 5 for an adapter, "
        "else 200.",
        low=1,
    )
    extractor_seed: int = option(0, "Seed of pre-training, and of the patches' filters.", low=0)
    extractor_symmetries: tuple[str, ...] = option(
        ("flip",),
        "Class-preserving augmentations for pre-training supcon_small: flip, invert "
        "(the colours), rotate (slightly), brighten, or none.",
        choices=("flip", "invert", "rotate", "brighten", "none"),
    )
    extractor_precision: str = option(
        "auto",
        "Data type of convolutions in pre-training: float32, bfloat16, or auto for bfloat16 if "
        "the hardware supports it natively.",
        choices=("auto", "float32", "bfloat16"),
    )
    extractor_classes: str | None = option(
        None,
        f"Classes to pre-train on, as in 0-49, or {FIRST_TASK}. Default: all for SupCon, else "
        "those of the first task.",
    )
    extractor_adapter: str | None = option(
        None,
        "lora adapts a pretrained transformer to the first task before it is frozen.",
        choices=("lora",),
    )
    extractor_features: str = option(
        "pooled",
        "A preset's own embedding (pooled), or several blocks of DINOv2 (multilevel), which is "
        "what --extractor=auto selects.",
        choices=("pooled", "multilevel"),
    )
    extractor_pool: int | None = option(
        None, "Height and width to average-pool a ResNet's feature maps to.", low=1
    )
    extractor_blocks: tuple[int, ...] = option(
        (),
        "ResNet blocks whose outputs are the features, as in 10,13,15. Default: the last block.",
        low=1,
    )
    extractor_mirror: bool = option(
        False, "Average the features of each image and its horizontal flip."
    )
    image_size: int | None = option(
        None,
        "Height and width in pixels that image files and a preset's inputs are resized to. "
        "Default: the preset's input size, else the files' size if it is uniform and at most 128, "
        "else 64.",
        low=1,
        high=1024,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.extractor_mirror and self.extractor == "none":
            raise OptionError("extractor_mirror", "needs an extractor. Add one, or remove it.")
        if self.extractor_adapter and (self.needs_pretraining or self.extractor == "patches"):
            raise OptionError(
                "extractor_adapter", "needs a pretrained transformer as the extractor."
            )
        for name in ("extractor_pool", "extractor_blocks"):
            if getattr(self, name) and self.extractor not in RESNETS:
                raise OptionError(name, "applies to resnet32 and resnet18 only. Remove it.")
        if self.extractor_symmetries != ("flip",) and self.extractor != "supcon_small":
            raise OptionError("extractor_symmetries", "applies to supcon_small only. Remove it.")
        if self.extractor_blocks:
            object.__setattr__(self, "extractor_blocks", tuple(sorted({*self.extractor_blocks})))
            widths, blocks_per_stage = RESNETS[self.extractor]
            block_count = len(widths) * blocks_per_stage
            if max(self.extractor_blocks) > block_count:
                raise OptionError(
                    "extractor_blocks", f"must be at most {block_count} for {self.extractor}."
                )

    def resolve_auto(self, x: Samples) -> Self:
        """Returns a copy with `auto` resolved for `x`. Texts get an encoder even with `none`."""
        kinds = {*getattr(x, "content_kinds", {}).values(), f"{x.kind}s"}
        is_low_resolution = self.image_size and self.image_size <= _MAX_RAW_IMAGE_SIZE
        if self.extractor not in ("auto", "none"):
            return self
        if kinds >= {"tables", "images"}:  # A table's heads grow with the square of its width.
            resolved = dataclasses.replace(self, extractor=PHOTO_BACKBONE)
        elif "texts" in kinds:
            resolved = dataclasses.replace(self, extractor=TEXT_ENCODER)
        elif self.extractor == "auto" and x.are_photos() and not is_low_resolution:
            resolved = dataclasses.replace(
                self, extractor=PHOTO_BACKBONE, extractor_features="multilevel"
            )
        else:
            resolved = dataclasses.replace(self, extractor="none")
        if resolved.extractor != "none":
            logger.info("The extractor is %s. Choose another with --extractor.", resolved.extractor)
        elif self.extractor_adapter:
            raise OptionError(
                "extractor_adapter", "needs a pretrained transformer as the extractor."
            )
        return resolved

    def compute_file_digest(self) -> str | None:
        """Returns the SHA-256 digest of the extractor if it is a .keras file, else None."""
        path = Path(self.extractor).expanduser()
        if path.suffix != ".keras" or not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @property
    def pretraining_options(self) -> Self:
        """A copy with defaults for the options that only select the trained network's features."""
        return dataclasses.replace(
            self, extractor_pool=None, extractor_blocks=(), extractor_mirror=False
        )

    @property
    def needs_pretraining(self) -> bool:
        return self.extractor in DEFAULT_EPOCHS

    @property
    def is_trained(self) -> bool:
        """Whether the extractor's weights depend on the user's samples."""
        return self.needs_pretraining or bool(self.extractor_adapter)

    @property
    def trains_on_first_task(self) -> bool:
        """Whether it is trained, and by default on the first task's own samples."""
        return self.extractor in RESNETS or bool(self.extractor_adapter)

    @property
    def epochs(self) -> int:
        return self.extractor_epochs or DEFAULT_EPOCHS.get(self.extractor, _ADAPTER_EPOCHS)
