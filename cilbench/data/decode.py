"""Decoding image files to RGB pixels, and hashing the pixels into image keys."""

import hashlib
from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image

MAX_PIXELS = 500_000_000

# Pillow raises all of these for corrupt files.
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError)
# An upper bound on a decoder's memory. JPEG 2000 needs the most, with several 32-bit copies of each channel.
DECODER_BASE_BYTES, DECODER_BYTES_PER_PIXEL = 32 << 20, 32

# Pillow raises DecompressionBombError at twice this value, before decoding. Its default would reject
# a 200-megapixel phone photograph.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2

# Raster formats only: Pillow would run Ghostscript on an EPS file.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")

EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(data: bytes, *, ignore_metadata: bool) -> Image.Image:
    """Decode an image to 8-bit RGB.

    Args:
        data: The contents of an image file in one of FORMATS.
        ignore_metadata: If true, ignore EXIF orientation and transparency, as the code behind the published
            results does. If false, apply the orientation and composite the image on a white background.
    """
    image = _open_image(data)
    return _convert_to_rgb(image) if ignore_metadata else _apply_orientation_and_alpha(image)


def hash_image(data: bytes) -> tuple[str, str]:
    """Return the image's keys for `ignore_metadata=False` and for `ignore_metadata=True`, in that order.

    Args:
        data: The contents of an image file. Only the decoded pixels are hashed, so the file format is irrelevant.
    """
    image = _open_image(data)
    raw_key = _hash_pixels(_convert_to_rgb(image))
    has_metadata = image.has_transparency_data or _get_exif_transpose(image) is not None
    display_key = _hash_pixels(_apply_orientation_and_alpha(image)) if has_metadata else raw_key
    return display_key, raw_key


def _open_image(data: bytes) -> Image.Image:
    """Decode `data`. The codecs report a failed allocation as corrupt data, so this raises MemoryError for them."""
    with suppress(*DECODE_ERRORS):
        return _load_image(data)
    np.empty(DECODER_BASE_BYTES + DECODER_BYTES_PER_PIXEL * _read_pixel_count(data), np.uint8)  # raises MemoryError
    return _load_image(data)  # Another thread may have freed memory since the first attempt.


def _load_image(data: bytes) -> Image.Image:
    image = Image.open(BytesIO(data), formats=FORMATS)
    image.load()
    return image


def _read_pixel_count(data: bytes) -> int:
    """Return width × height from the file's header. WebP is parsed here, because `Image.open` allocates its canvas."""
    match data[8:16]:
        case b"WEBPVP8 ":
            offset, bit_count, shift = 26, 14, 16
        case b"WEBPVP8L":
            offset, bit_count, shift = 21, 14, 14
        case b"WEBPVP8X":
            offset, bit_count, shift = 24, 24, 24
        case _:
            image = Image.open(BytesIO(data), formats=FORMATS)
            return image.width * image.height
    fields, mask = int.from_bytes(data[offset : offset + 6], "little"), (1 << bit_count) - 1
    return min(((fields & mask) + 1) * ((fields >> shift & mask) + 1), MAX_PIXELS)  # VP8L and VP8X store size - 1


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Read only the orientation tag: `ImageOps.exif_transpose` fails if other tags are malformed."""
    try:
        return EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except SyntaxError:  # image viewers also ignore EXIF data that they cannot parse
        return None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return _convert_to_uint8(image).convert("RGB")
    if image.has_transparency_data:
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def _apply_orientation_and_alpha(image: Image.Image) -> Image.Image:
    if (transpose := _get_exif_transpose(image)) is not None:
        image = image.transpose(transpose)
    if image.has_transparency_data and not image.mode.startswith("I"):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return _convert_to_rgb(image)


def _convert_to_uint8(image: Image.Image) -> Image.Image:
    """Rescale 16-bit or floating-point grayscale to 0..255; `Image.convert` would clip it instead."""
    max_value = 1 if image.mode == "F" else 65535
    values = np.asarray(image, dtype=np.float32)
    if not 0 <= values.min() <= values.max() <= max_value:
        raise ValueError(f"expected pixel values in [0, {max_value}], got [{values.min():g}, {values.max():g}]")
    if 0 < values.max() < max_value / 16:  # such as 12-bit data, which would be rescaled to nearly black
        raise ValueError(
            f"the maximum pixel value is only {values.max():g} of {max_value}, so the bit depth is unknown"
        )
    return Image.fromarray(np.rint(values * (255 / max_value)).astype(np.uint8))


def _hash_pixels(image: Image.Image) -> str:
    hasher = hashlib.sha256(f"{image.width}x{image.height}".encode())
    hasher.update(image.tobytes())
    return hasher.hexdigest()[:32]
