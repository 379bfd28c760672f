"""Encoded images as input, in Python and in a SavedModel."""

import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageCms

from tfcl import Learner, UserError
from tfcl.data.decoding import load_image
from tfcl.serving.image_decoding import decode_images

PHOTO = Image.fromarray(np.uint8(np.random.default_rng(0).integers(256, size=(3, 4, 3))))
PHOTO = PHOTO.resize((64, 48))
SHAPE = (16, 16, 3)


def encode_image(image, image_format="PNG", **options):
    image.save(content := io.BytesIO(), image_format, **options)
    return content.getvalue()


def encode_with_orientation(orientation, byte_order):
    exif = Image.Exif()
    exif.endian = byte_order
    exif[0x0112] = orientation
    return encode_image(PHOTO, "JPEG", exif=exif, quality=95)


def test_graph_decodes_as_pillow_does():
    transparent = PHOTO.copy()
    transparent.putalpha(PHOTO.convert("L"))
    contents = [encode_with_orientation(n, order) for n in range(1, 9) for order in "<>"]
    contents += map(encode_image, (PHOTO.convert("L"), PHOTO.convert("P"), transparent))
    contents += [encode_image(transparent.convert("LA")), encode_image(PHOTO, "GIF")]
    contents += [encode_image(PHOTO, "BMP"), encode_image(PHOTO, "WEBP", lossless=True)]
    expected = np.array([load_image(content, SHAPE) for content in contents])
    errors = np.abs(decode_images(tf.constant(contents), SHAPE, None) - expected)
    assert errors.mean(axis=(1, 2, 3)).max() < 2


def test_bytes_are_learned_and_served_with_the_class_list(image_encoder, tmp_path):
    contents = [encode_image(PHOTO.rotate(angle)) for angle in (0, 5, 10, 180, 185, 190)]
    learner = Learner(extractor=image_encoder).fit(contents, ["up"] * 3 + ["down"] * 3)
    learner.export(tmp_path / "export")
    exported = tf.saved_model.load(tmp_path / "export")
    outputs = exported.signatures["serve_bytes"](x=tf.constant(contents))
    np.testing.assert_allclose(outputs["probabilities"], learner.predict_proba(contents), atol=0.05)
    assert exported.signatures["classes"]()["classes"].numpy().tolist() == [b"down", b"up"]
    with pytest.raises(UserError, match="Cannot read image 1"):
        learner.predict([contents[0], b"not an image"])


def test_heic_is_read():
    expected = load_image(PHOTO, SHAPE).astype(int)
    assert np.abs(load_image(encode_image(PHOTO, "HEIF", quality=95), SHAPE) - expected).mean() < 4


def test_color_profile_is_applied_and_a_broken_one_is_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    expected = load_image(PHOTO, SHAPE).astype(int)
    actual = load_image(encode_image(PHOTO, icc_profile=swapped), SHAPE)
    assert np.abs(actual[..., ::-1] - expected).max() <= 2
    np.testing.assert_array_equal(
        load_image(encode_image(PHOTO, icc_profile=b"?"), SHAPE), expected
    )
