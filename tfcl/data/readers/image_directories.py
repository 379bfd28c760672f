"""Reads class directories of images. Ambiguous layouts raise, and skipped files are reported."""

import dataclasses
import re
from pathlib import Path

from tfcl.common.errors import UserError, format_list
from tfcl.data.dataset import Dataset, Labelled
from tfcl.data.decoding import is_image
from tfcl.data.images import Images
from tfcl.data.labels import convert_labels
from tfcl.data.readers.columns import get_table_suffix

# Hidden entries and those that operating systems create. A name like ".22 rifle" is a class.
_IGNORED_NAME_PATTERN = re.compile(
    r"\.(?!\d+ )|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini|\$RECYCLE\.BIN|#recycle"
)
_WORDS_BY_ROLE = {  # A test partition is preferred to a validation partition.
    "train": {"train", "training", "trainset", "trn"},
    "test": {"test", "testing", "testset", "tst", "holdout"},
    "validation": {"val", "valid", "validation", "validate", "valset", "dev", "eval", "evaluation"},
    "unlabelled": {"pred", "predict", "prediction", "unlabelled", "unlabeled", "unsup"},
}
_ROLE_WORDS = set().union(*_WORDS_BY_ROLE.values())
_ANNOTATION_NAMES = {"mask", "masks", "label", "labels", "annotations", "segmentations"}
_WRAPPER_NAMES = {"images", "imgs", "img", "photos", "pictures", "jpg", "jpeg", "png", "data"}


@dataclasses.dataclass(frozen=True)
class Directory:
    """A directory tree.

    Attributes:
        path: The root of the tree.
        images: The image files directly in `path`.
        other_files: The other files directly in `path`.
        children: The subdirectories.
    """

    path: Path
    images: list[Path]
    other_files: list[Path]
    children: list[Directory]

    @classmethod
    def from_path(cls, path: Path, ancestors: tuple[Path, ...] = ()) -> Directory:
        """Scans `path` recursively. `ancestors` are resolved paths, to detect link cycles."""
        directory = cls(path, [], [], [])
        ancestors = (*ancestors, path.resolve())
        for entry in sorted(path.iterdir()):
            if _IGNORED_NAME_PATTERN.match(entry.name):
                continue
            if entry.is_symlink() and not entry.exists():
                raise UserError(f"The symbolic link {entry} is broken. Fix or remove it.")
            if not entry.is_dir():
                (directory.images if is_image(entry) else directory.other_files).append(entry)
            elif any(ancestor.is_relative_to(entry.resolve()) for ancestor in ancestors):
                raise UserError(
                    f"The symbolic link {entry} points to an ancestor directory. Remove it."
                )
            else:
                directory.children.append(cls.from_path(entry, ancestors))
        return directory

    def list_images(self) -> list[Path]:
        """Returns the sorted image files at any depth."""
        nested_images = (image for child in self.children for image in child.list_images())
        return sorted([*self.images, *nested_images])

    def list_other_files(self) -> list[Path]:
        """Returns the non-image files at any depth."""
        nested_files = (file for child in self.children for file in child.list_other_files())
        return [*self.other_files, *nested_files]

    @property
    def nonempty_children(self) -> list[Directory]:
        """The subdirectories that contain an image at any depth."""
        return [child for child in self.children if child.images or child.nonempty_children]

    def skip_wrappers(self) -> Directory:
        """Returns the tree below wrapper directories, as in train/train/cat or train/images/cat."""
        children = self.nonempty_children
        if len(children) != 1 or self.images or children[0].images:
            return self
        is_wrapper = children[0].path.name.lower() in {self.path.name.lower(), *_WRAPPER_NAMES}
        return children[0].skip_wrappers() if is_wrapper else self

    @property
    def role(self) -> str | None:
        """The partition that the name denotes, as in Training, seg_test or val2017."""
        words = {
            word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", self.path.name)
        }
        return next((role for role, names in _WORDS_BY_ROLE.items() if words & names), None)


def read_image_directories(path: Path) -> Dataset:
    """Reads one directory per class, either in `path` or in its training and test partitions."""
    root = Directory.from_path(path)
    skipped_files = tuple(map(str, root.list_other_files()))
    if not (train := _find_training_partition(root)):
        _check_unambiguous(root)
        _check_are_classes(root)
        return Dataset(str(path), _read_classes(root), skipped=skipped_files)
    test_candidates = [
        partition
        for role in ("test", "validation")
        for partition in root.nonempty_children
        if partition.role == role and _get_class_names(partition) & _get_class_names(train)
    ]
    partitions = [train, *test_candidates[:1]]
    unused_paths = (f"{child.path}/" for child in root.nonempty_children if child not in partitions)
    train, *tests = (partition.skip_wrappers() for partition in partitions)
    # Class directories in the test partition would determine which level has the classes.
    if not any(child.images for test in tests for child in test.nonempty_children):
        _check_unambiguous(train)
    _check_are_classes(train)
    test = None
    if tests:
        test = _read_classes(dataclasses.replace(tests[0], children=tests[0].nonempty_children))
    skipped = (*unused_paths, *map(str, root.images), *skipped_files)
    return Dataset(str(path), _read_classes(train), test, skipped=skipped)


def _find_training_partition(root: Directory) -> Directory | None:
    """Returns None if the subdirectories are classes, such as "train", "car" and "bus"."""
    children = root.nonempty_children
    candidates = [child for child in children if child.role == "train"]
    without_role = [child for child in children if not child.role]
    if not candidates or (
        without_role and all(child.images for child in candidates) and not _has_common_classes(root)
    ):
        return None
    exact_role_count = sum(child.path.name.lower() in _ROLE_WORDS for child in children)
    if exact_role_count < 2 and not any(child.nonempty_children for child in children):
        return None  # Classes such as steam_train and test_tube.
    train = candidates[0]
    if conflicts := [*candidates[1:], *without_role]:
        raise UserError(
            f"{root.path} is ambiguous: {train.path.name} may be the training partition, or a "
            f"class like {_format_names(conflicts)}. If it is the partition, pass {train.path} or "
            "move the other directories elsewhere. If it is a class, move one of its images "
            "directly into it."
        )
    return train


def _get_class_names(directory: Directory) -> set[str]:
    """Returns the case-folded names of the subdirectories that would be its classes."""
    return {child.path.name.casefold() for child in directory.skip_wrappers().nonempty_children}


def _format_names(directories: list[Directory]) -> str:
    return format_list([directory.path.name for directory in directories])


def _has_common_classes(root: Directory) -> bool:
    """Returns whether two partitions have subdirectories of the same name."""
    names = [
        name for child in root.nonempty_children if child.role for name in _get_class_names(child)
    ]
    return len(set(names)) < len(names)


def _check_unambiguous(root: Directory) -> None:
    """Raises `UserError` if the subdirectories could be either classes or wrappers of classes."""
    classes = root.nonempty_children
    if len(classes) == 1:
        while len(classes[0].nonempty_children) == 1 and not classes[0].images:
            classes = classes[0].nonempty_children
        # A few images next to the subdirectories may be previews.
        has_many_direct_images = 4 * len(classes[0].images) >= len(classes[0].list_images())
        names = list(_get_class_names(classes[0]) - _WRAPPER_NAMES)
        is_ambiguous = len(names) > 1 and not has_many_direct_images
    else:
        names = [name for child in classes for name in _get_class_names(child) - _WRAPPER_NAMES]
        are_partitions = len(set(names)) < len(names) or all(child.role for child in classes)
        is_ambiguous = (
            bool(classes) and are_partitions and not any(child.images for child in classes)
        )
    if is_ambiguous:
        raise UserError(
            f"{root.path} would be read as the classes {_format_names(root.nonempty_children)}, "
            f"which contain the directories {_format_names(classes[0].nonempty_children)}. If "
            f"those are the classes, pass {classes[0].path}. If not, move "
            f"{'one of their' if classes[1:] else 'their'} images directly into it."
        )


def _check_are_classes(root: Directory) -> None:
    """Rejects subdirectories that contain masks, or images whose labels are in a table file."""
    children = root.nonempty_children
    names = {child.path.name.lower() for child in children}
    if names & _WRAPPER_NAMES and names & _ANNOTATION_NAMES:
        raise UserError(
            f"{root.path} has the directories {_format_names(children)}, as for segmentation. "
            "tfcl classifies whole images: give it one directory of images per class."
        )
    are_containers = all(
        child.role or child.path.name.lower() in _WRAPPER_NAMES for child in children
    )
    if children and are_containers and (tables := list(filter(get_table_suffix, root.other_files))):
        table = next((path for path in tables if "train" in path.name.lower()), tables[0])
        raise UserError(
            f"{root.path} has no class directories, only {_format_names(children)}. If {table} has "
            "the labels, pass it with --label_column and --image_column."
        )


def _read_classes(partition: Directory) -> Labelled:
    """Returns the images of each subdirectory, labelled with its name."""
    if partition.images:
        raise UserError(
            f"{partition.images[0]} has no class. "
            "Move each image into a directory named after its class."
        )
    if not partition.children:
        raise UserError(
            f"{partition.path} contains no data. "
            "Add one directory of images per class, or x_train.npy and y_train.npy."
        )
    class_images = {child.path: child.list_images() for child in partition.children}
    if empty_paths := [path for path, images in class_images.items() if not images]:
        raise UserError(
            f"The class directory {empty_paths[0]} contains no images. Add images or remove it."
        )
    labels = [path.name for path, images in class_images.items() for _ in images]
    paths = tuple(image for images in class_images.values() for image in images)
    return Labelled(Images(paths), convert_labels(labels, len(paths), str(partition.path)))
