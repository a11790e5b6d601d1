"""Preprocessing: from an encoded image to a square crop of uint8 pixels."""

import math
from typing import Literal, NamedTuple, Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict

from cilbench.data.decode import decode_image
from cilbench.filesystem import hash_json

PreprocessName = Literal["paper", "native", "light"]

CROP_AREA = (0.05, 1.0)  # range of a random crop's area, as a fraction of the image
LIGHT_CROP_AREA = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)  # range of a random crop's width / height
MAX_CROP_ATTEMPTS = 10
MAX_ASPECT_RATIO = 64  # above this, only the cropped region is resized, since most pixels would be discarded


class CropSpec(NamedTuple):
    """A deferred transform: resize `pixels` to `resized_size`, crop a square at `offset`, and optionally flip."""

    pixels: np.ndarray  # [height, width, 3], uint8
    size: int  # side length of the output
    resized_size: tuple[int, int]  # (width, height)
    offset: tuple[int, int] = (0, 0)  # (left, top)
    resampling: Image.Resampling = Image.Resampling.BILINEAR
    flip: bool = False  # horizontal

    @classmethod
    def from_square(cls, square: np.ndarray) -> Self:
        """Create the identity transform.

        Args:
            square: Pixels that already have the output shape, [size, size, 3].
        """
        return cls(square, len(square), (len(square), len(square)))

    def render(self) -> np.ndarray:
        """Apply the transform with Pillow and return uint8 pixels, [size, size, 3]."""
        left, top = self.offset
        image = Image.fromarray(self.pixels).resize(self.resized_size, self.resampling)
        image = image.crop((left, top, left + self.size, top + self.size))
        return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flip else image)


class Preprocess(BaseModel):
    """The preprocessing of a network's input. `mean` and `std` are applied later, on the device.

    The field names and values are hashed into run ids and feature cache keys.
    """

    model_config = ConfigDict(frozen=True)

    name: PreprocessName
    size: int  # side length of the crop
    resize: int  # length of the shorter side before the center crop
    squash: bool = False  # resize both sides to `resize`, ignoring the aspect ratio
    interpolation: str = "bicubic"
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[float, float, float] = (1, 1, 1)

    @classmethod
    def from_paper_protocol(cls, size: int) -> Self:
        """Create the published preprocessing: resize to 256, center crop to 224, no normalization.

        Args:
            size: The network's input size. The resize keeps the ratio 256 / 224.
        """
        return cls(name="paper", size=size, resize=size * 256 // 224)

    @property
    def fingerprint(self) -> str:
        return hash_json(self.model_dump())

    @property
    def ignores_metadata(self) -> bool:
        """Whether EXIF orientation and transparency are ignored, as in the published protocol."""
        return self.name == "paper"

    @property
    def has_light_augmentation(self) -> bool:
        """Whether training uses large crops and no flips, for classes such as digits that both would change."""
        return self.name == "light"

    @property
    def crop_area(self) -> tuple[float, float]:
        return LIGHT_CROP_AREA if self.has_light_augmentation else CROP_AREA

    def decode_image(self, data: bytes) -> Image.Image:
        """Decode an image to 8-bit RGB, respecting `ignores_metadata`.

        Args:
            data: The contents of an image file.
        """
        return decode_image(data, ignore_metadata=self.ignores_metadata)

    def get_center_crop(self, image: Image.Image) -> CropSpec:
        """Return the evaluation transform: a resize and a center crop, with torchvision's rounding.

        Args:
            image: A decoded RGB image.
        """
        short_side = min(image.size)
        width, height = (self.resize if self.squash else int(self.resize * side / short_side) for side in image.size)
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        right, bottom = left + self.size, top + self.size
        resampling = Image.Resampling[self.interpolation.upper()]
        if max(width, height) > MAX_ASPECT_RATIO * self.resize:
            scale_x, scale_y = image.width / width, image.height / height
            source_box = (
                left * scale_x,
                top * scale_y,
                min(right * scale_x, image.width),
                min(bottom * scale_y, image.height),
            )
            return CropSpec.from_square(np.asarray(image.resize((self.size, self.size), resampling, source_box)))
        if max(image.size) > self.size:  # resize eagerly: the crop is cheaper to transfer than the source image
            crop = image.resize((width, height), resampling).crop((left, top, right, bottom))
            return CropSpec.from_square(np.asarray(crop))
        return CropSpec(np.asarray(image), self.size, (width, height), (left, top), resampling)

    def downscale_for_augmentation(self, image: Image.Image) -> np.ndarray:
        """Return the pixels to sample random crops from, [height, width, 3].

        Args:
            image: A decoded RGB image. A large one is downscaled until its smallest random crop has size² pixels.
        """
        if (scale := self.size / math.sqrt(image.width * image.height * self.crop_area[0])) < 1:
            downscaled_size = math.ceil(image.width * scale), math.ceil(image.height * scale)
            image = image.resize(downscaled_size, Image.Resampling.BOX)
        return np.asarray(image)

    def sample_random_crop(self, pixels: np.ndarray, seed: int) -> CropSpec:
        """Return the training transform: a random resized crop and, except under `light`, a random horizontal flip.

        Args:
            pixels: The source image, [height, width, 3].
            seed: Determines the crop box and the flip.
        """
        rng = np.random.default_rng(seed)
        left, top, right, bottom = sample_crop_box(pixels.shape[1], pixels.shape[0], rng, self.crop_area)
        flip = not self.has_light_augmentation and rng.random() < 0.5
        return CropSpec(pixels[top:bottom, left:right], self.size, (self.size, self.size), flip=flip)


def sample_crop_box(
    width: int, height: int, rng: np.random.Generator, area_range: tuple[float, float] = CROP_AREA
) -> tuple[int, int, int, int]:
    """Sample an Inception-style crop and return (left, top, right, bottom).

    The area is uniform in `area_range` and the aspect ratio is log-uniform in CROP_RATIO. If none of
    MAX_CROP_ATTEMPTS samples fits inside the image, the result is a center crop.

    Args:
        width: Image width in pixels.
        height: Image height in pixels.
        rng: The random number generator to draw from.
        area_range: The smallest and largest area, as fractions of the image.
    """
    for _ in range(MAX_CROP_ATTEMPTS):
        area = width * height * rng.uniform(*area_range)
        aspect_ratio = math.exp(rng.uniform(math.log(CROP_RATIO[0]), math.log(CROP_RATIO[1])))
        crop_width, crop_height = round(math.sqrt(area * aspect_ratio)), round(math.sqrt(area / aspect_ratio))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            left, top = int(rng.integers(width - crop_width + 1)), int(rng.integers(height - crop_height + 1))
            break
    else:
        crop_width = min(width, round(height * CROP_RATIO[1]))
        crop_height = min(height, round(width / CROP_RATIO[0]))
        left, top = (width - crop_width) // 2, (height - crop_height) // 2
    return left, top, left + crop_width, top + crop_height
