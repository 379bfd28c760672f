import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.helpers import write_images
from tfcl import UserError
from tfcl.data.decoding import load_image
from tfcl.data.images import Images
from tfcl.data.readers.local import read_dataset

GRAYSCALE_PIXELS = np.kron([[0, 60, 120], [160, 200, 255]], np.ones((8, 8))).astype(np.uint8)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.PNG"),
        ("RGBA", "a.png"),
        ("LA", "a.png"),
        ("P", "a.gif"),
        ("CMYK", "a.JPG"),
        ("RGB", "a.webp"),
        ("RGB", "a.bmp"),
    ],
)
def test_modes_and_formats_are_decoded_to_rgb(mode, name, tmp_path):
    Image.fromarray(GRAYSCALE_PIXELS).convert(mode).save(tmp_path / name, quality=100)
    np.testing.assert_allclose(
        load_image(tmp_path / name, (16, 24, 3)), np.dstack([GRAYSCALE_PIXELS] * 3), atol=4
    )


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_16_bit_images_are_scaled_to_8_bits(name, tmp_path):
    Image.fromarray(GRAYSCALE_PIXELS.astype(np.uint16) * 257).save(tmp_path / name)
    np.testing.assert_array_equal(
        load_image(tmp_path / name, (16, 24, 1))[..., 0], GRAYSCALE_PIXELS
    )


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GRAYSCALE_PIXELS)).save(tmp_path / "a.jpg", exif=exif, quality=100)
    images = Images((tmp_path / "a.jpg",))
    assert images.get_native_shape() == (16, 24, 1)
    np.testing.assert_allclose(images.load((16, 24, 1))[0, ..., 0], GRAYSCALE_PIXELS, atol=2)


def test_transparent_pixels_become_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert load_image(tmp_path / "a.png", (2, 2, 3)).min() == 255


def test_ignored_files_mixed_sizes_and_a_class_named_train_are_accepted(tmp_path):
    write_images(tmp_path, {"train": 0, "café au lait": 200}, count=2)
    write_images(tmp_path / "train", {"more": 0}, count=1, size=(30, 5))
    for non_image_name in (".DS_Store", "train/Thumbs.db", "train/._0.png", "notes.txt"):
        (tmp_path / non_image_name).write_text("x")
    train = read_dataset(tmp_path).train
    assert train.y.tolist() == ["café au lait"] * 2 + ["train"] * 3
    batches = train.x.iterate_batches(train.x.get_native_shape(), 2)
    assert [len(batch) for batch in batches] == [2, 2, 1]


def test_train_and_validation_directories_become_partitions(tmp_path):
    write_images(tmp_path / "Train", {"a": 0}, count=3)
    write_images(tmp_path / "val", {"a": 0}, count=1)
    dataset = read_dataset(tmp_path)
    assert (len(dataset.train), len(dataset.test)) == (3, 1)


def test_the_error_names_a_truncated_image(tmp_path):
    truncated_path = write_images(tmp_path, {"a": 100}, size=(40, 40)) / "a" / "3.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:300])
    with pytest.raises(UserError, match=r"3\.png"):
        read_dataset(tmp_path).train.x.load((8, 8, 3))


def test_an_image_without_a_class_is_rejected(tmp_path):
    with pytest.raises(UserError, match="has no class"):
        read_dataset(write_images(tmp_path, {"a": 0}) / "a")


def test_a_wrapper_directory_is_not_read_as_a_class(tmp_path):
    write_images(tmp_path / "february", {"fox": (200, 80, 0), "owl": (90, 90, 90)})
    with pytest.raises(UserError, match=r"If those are the classes, pass .*february"):
        read_dataset(tmp_path)
    write_images(tmp_path, {"cat": (0, 0, 0)})
    assert set(read_dataset(tmp_path).train.y) == {"cat", "february"}


def test_tiff_orientation_is_applied(tmp_path):
    Image.fromarray(np.rot90(GRAYSCALE_PIXELS)).save(tmp_path / "a.tif", tiffinfo={0x0112: 6})
    images = Images((tmp_path / "a.tif",))
    assert images.get_native_shape() == (16, 24, 1)
    np.testing.assert_array_equal(images.load((16, 24, 1))[0, ..., 0], GRAYSCALE_PIXELS)


def test_16_bit_transparency_is_applied_and_an_unknown_range_is_rejected(tmp_path):
    Image.fromarray(GRAYSCALE_PIXELS.astype(np.uint16) * 257).save(
        tmp_path / "a.png", transparency=0
    )
    assert load_image(tmp_path / "a.png", (16, 24, 1))[0, ::8, 0].tolist() == [255, 60, 120]
    Image.fromarray(GRAYSCALE_PIXELS.astype(np.uint16)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="values reach 255, so their full range is unknown"):
        Images((tmp_path / "a.png",)).load((16, 24, 1))


def write_layout(root, *paths):
    """Writes two images per directory, one for a path with a suffix, none for one ending in /."""
    for name in paths:
        if Path(name).suffix.islower():
            Image.new("RGB", (4, 4)).save(root / name)
        elif name.endswith("/"):
            (root / name).mkdir(parents=True)
        else:
            write_images(root, {name: 0}, count=2)
    return root


def list_class_paths(*parents):
    return [f"{parent}/{name}" for parent in parents for name in "ab"]


@pytest.mark.parametrize(
    ("paths", "expected_classes", "test_sample_count", "expected_skipped"),
    [
        (list_class_paths("Training", "Testing"), "a b", 4, []),
        ([*list_class_paths("seg_train", "seg_test"), "seg_pred"], "a b", 4, ["seg_pred"]),
        ([*list_class_paths("train2017", "val2017"), "train2017/._x.jpg"], "a b", 4, []),
        ([*list_class_paths("train", "valid"), "test"], "a b", 4, ["test"]),
        (
            [*list_class_paths("TrainImages", "dev"), "test/unknown", "cover.jpg"],
            "a b",
            4,
            ["test", "cover.jpg"],
        ),
        ([*list_class_paths("train", "val"), "val/c/"], "a b", 4, []),
        (["bus", "train", "test tube"], "bus test tube train", 0, []),
        (["steam_train", "toy_train"], "steam_train toy_train", 0, []),
        (["train"], "train", 0, []),
        (["cat/images", "dog/images"], "cat dog", 0, []),
        (list_class_paths("seg_train/seg_train", "seg_test/seg_test"), "a b", 4, []),
        (list_class_paths("train/images", "val/images"), "a b", 4, []),
        (["train/a/2025", "train/b/2025", *list_class_paths("test")], "a b", 4, []),
        (["cat", "cat/indoors", "cat/outdoors"], "cat", 0, []),
        ([".22 rifle", "bow", "$RECYCLE.BIN"], ".22 rifle bow", 0, []),
    ],
)
def test_unambiguous_layouts_are_read(
    paths, expected_classes, test_sample_count, expected_skipped, tmp_path
):
    dataset = read_dataset(write_layout(tmp_path, *paths))
    assert " ".join(np.unique(dataset.train.y)) == expected_classes
    assert len(dataset.test or ()) == test_sample_count
    assert [Path(name).name for name in dataset.skipped] == expected_skipped


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([*list_class_paths("train", "test"), "train/preview.jpg"], "preview.jpg has no class"),
        (["bus", "car", "train/steam", "train/electric"], "ambiguous"),
        (list_class_paths("january", "february"), "If those are the classes"),
        (["january/cat", "february/cat", "february/fox", "march/owl"], "If those are the classes"),
        (list_class_paths("train", "train_more"), "ambiguous"),
        (["train", "test"], "has no class"),
        (list_class_paths("train/january", "train/february"), "If those are the classes"),
        (list_class_paths("archive/pets"), "pass .*archive/pets"),
        (list_class_paths("archive/data/train", "archive/data/test"), "pass .*archive/data"),
        ([*list_class_paths("pets"), "pets/preview.jpg"], "pass .*pets"),
        (["january/Cat", "february/cat"], "If those are the classes"),
    ],
)
def test_ambiguous_or_invalid_layouts_are_rejected(paths, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_dataset(write_layout(tmp_path, *paths))


@pytest.mark.parametrize("target", ["..", ".", "../../..", "missing"])
def test_cyclic_and_broken_symbolic_links_are_rejected(target, tmp_path):
    (write_layout(tmp_path / "photos", "a", "b") / "a/link").symlink_to(target)
    with pytest.raises(UserError, match=r"The symbolic link .*a/link"):
        read_dataset(tmp_path / "photos")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_despite_a_malformed_tag(orientation, tmp_path, rng):
    def pack_exif_entry(tag, type_code, value):
        return struct.pack("<HHI4s", tag, type_code, 1, value)

    tags = [
        pack_exif_entry(0x0112, 3, bytes([orientation])),
        pack_exif_entry(0x011A, 2, b"7"),  # XResolution as a string instead of a rational.
    ]
    image = Image.fromarray(rng.integers(0, 256, (4, 6, 3), np.uint8))
    for name, tag_count in (("valid.png", 1), ("malformed.png", 2)):
        exif = b"II*\0" + struct.pack("<IH", 8, tag_count) + b"".join(tags[:tag_count]) + bytes(4)
        image.save(tmp_path / name, exif=exif)
    expected_pixels = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "valid.png")))
    images = Images((tmp_path / "malformed.png",))
    np.testing.assert_array_equal(images.load(images.get_native_shape())[0], expected_pixels)


def test_pillow_formats_are_read_and_other_files_are_reported(tmp_path):
    write_layout(tmp_path, "a", "a/x.jpe", "a/x.jp2", "a/x.tga")
    Image.new("RGB", (4, 4)).save(tmp_path / "a/download", "JPEG")
    (tmp_path / "a/x.cr3").write_bytes(bytes(64))
    dataset = read_dataset(tmp_path)
    assert len(dataset.train.x.load((4, 4, 3))) == 6
    assert dataset.skipped == (str(tmp_path / "a/x.cr3"),)
