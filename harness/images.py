"""Small images generated from a seed."""

from io import BytesIO

import numpy as np
import pillow_heif
from PIL import Image, ImageDraw

pillow_heif.register_heif_opener()  # Lets Pillow write the format.


def make_noise_image(seed, size=(64, 48)):
    """Return smooth color noise that resembles no other seed's."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, image_format="PNG", **options):
    output = BytesIO()
    image.save(output, image_format, **options)
    return output.getvalue()


def make_png(seed, size=(64, 48)):
    return encode_image(make_noise_image(seed, size))


def write_files(directory, files):
    """Write `files`, which maps relative paths to bytes or to the seed of a PNG."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else make_png(content))
    return directory


def compute_mean_difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def make_collage(seed, size=(600, 500)):
    """Return random triangles, whose corners local features can match."""
    generator, image = np.random.default_rng(seed), make_noise_image(seed, size)
    draw = ImageDraw.Draw(image)
    for _ in range(size[0] * size[1] // 500):
        corners = generator.uniform(0, size) + generator.uniform(-22, 22, (3, 2))
        draw.polygon(corners.ravel().tolist(), tuple(generator.integers(0, 256, 3).tolist()))
    return image
