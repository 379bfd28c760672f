"""Decodes image files with TensorFlow operations, as `tfcl.data.decoding` does with Pillow."""

import tensorflow as tf

from tfcl.data.samples import Shape
from tfcl.layers import SmoothResizing

_MAX_HEADER_BYTES = 2**16
_LUMINANCE_WEIGHTS = [[0.299], [0.587], [0.114]]
# An EXIF entry with the orientation, up to its value, in each byte order.
_ORIENTATION_ENTRIES = (
    b"\x01\x12\x00\x03\x00\x00\x00\x01\x00",
    b"\x12\x01\x03\x00\x01\x00\x00\x00",
)


def decode_images(contents: tf.Tensor, shape: Shape, resizing: SmoothResizing | None) -> tf.Tensor:
    """Maps [batch] JPEG, PNG, GIF, BMP or WebP files to float32 [batch, *shape], from 0 to 255.

    `resizing` is the extractor's own. Without one, images are stretched.
    """

    def decode_image(content: tf.Tensor) -> tf.Tensor:
        image = tf.io.decode_image(content, expand_animations=False)
        image = _apply_orientation(image, _find_orientation(content))
        image = _convert_to_rgb(tf.cast(image, tf.float32))[None]
        image = (
            resizing.call(image)
            if resizing
            else tf.image.resize(image, shape[:2], "bicubic", antialias=True)
        )
        image = tf.clip_by_value(image[0], 0, 255)
        return tf.ensure_shape(image if shape[2] == 3 else image @ _LUMINANCE_WEIGHTS, shape)

    return tf.map_fn(decode_image, contents, fn_output_signature=tf.TensorSpec(shape))


def _find_orientation(content: tf.Tensor) -> tf.Tensor:
    """Returns the value of the file's first orientation entry, or 1."""
    header = tf.cast(tf.io.decode_raw(content, tf.uint8, fixed_length=_MAX_HEADER_BYTES), tf.int32)
    values = 0
    for entry in _ORIENTATION_ENTRIES:
        windows = [header[offset:][: _MAX_HEADER_BYTES - 16] for offset in range(len(entry) + 1)]
        is_match = tf.reduce_all([w == byte for w, byte in zip(windows, entry, strict=False)], 0)
        values += tf.where(is_match, windows[-1], 0)
    return tf.gather(values, tf.argmax(tf.minimum(values, 1)))


def _apply_orientation(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    image = tf.cond(orientation > 4, lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
    for axis, orientations in ((0, (3, 4, 7, 8)), (1, (2, 3, 6, 7))):
        is_flipped = tf.reduce_any(orientation == orientations)
        image = tf.reverse(image, tf.boolean_mask([axis], [is_flipped]))
    return image


def _convert_to_rgb(image: tf.Tensor) -> tf.Tensor:
    """Takes one to four channels, and composites an alpha channel over white."""
    channel_count = tf.shape(image)[2]
    colors = tf.gather(image, tf.where(channel_count > 2, [0, 1, 2], 0), axis=2)
    opacity = tf.where(channel_count % 2 == 0, image[:, :, -1:] / 255, 1.0)
    return tf.ensure_shape(opacity * colors + 255 * (1 - opacity), (None, None, 3))
