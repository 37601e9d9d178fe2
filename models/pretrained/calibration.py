"""Generates the images on which `semantic` is calibrated, so that its export needs no dataset."""

from string import ascii_letters, digits

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from serupa.models.imaging import synthetic

_PALETTE_SIZE = 6
_WORD_LENGTH = 7


def generate_pattern_images(rng: np.random.Generator, size: int) -> list[Image.Image]:
    """Return batik patterns, noise at 12 resolutions, and ellipses on uniform backgrounds."""
    pattern_images = [
        synthetic.draw_batik_pattern(motif, rng.uniform(0, 255, (4, 3)), rng, size)
        for motif in [*synthetic.BATIK_MOTIFS] * 4
    ]
    noise_images = [
        Image.fromarray(rng.integers(0, 256, (resolution, resolution, 3), np.uint8))
        for resolution in np.geomspace(2, 128, 12).astype(int)
    ]
    object_images = []
    for index, texture in enumerate((pattern_images + noise_images)[::3]):
        color = (255, 255, 255) if index % 2 else tuple(rng.integers(0, 256, 3).tolist())
        mask = Image.new("L", (size, size))
        bounding_box = [*rng.integers(0, size // 3, 2), *rng.integers(2 * size // 3, size, 2)]
        ImageDraw.Draw(mask).ellipse(bounding_box, 255)
        background = Image.new("RGB", mask.size, color)
        object_images.append(Image.composite(texture.resize(mask.size), background, mask))
    return pattern_images + noise_images + object_images


def draw_dead_leaves(rng: np.random.Generator, size: int) -> Image.Image:
    """Draw occluding, textured shapes and words of many sizes: the dead leaves model.

    Its statistics resemble those of photographs (Lee, Mumford and Huang, 2001).
    """
    canvas_size, saturation = 2 * size, rng.uniform(10, 70)
    grays = rng.uniform(30, 235, (_PALETTE_SIZE, 1))
    palette = grays + saturation * rng.normal(size=(_PALETTE_SIZE, 3))

    def draw_texture(resolution: int, contrast: float) -> Image.Image:
        color = (palette[rng.integers(_PALETTE_SIZE)] * rng.uniform(0.6, 1.2)).clip(0, 255)
        shape = resolution, resolution
        noise = rng.normal(size=(*shape, 1)) + 0.3 * rng.normal(size=(*shape, 3))
        pixels = (color + contrast * noise).clip(0, 255).astype(np.uint8)
        return Image.fromarray(pixels).resize((canvas_size,) * 2, Image.Resampling.BICUBIC)

    image, shape_count = draw_texture(3, 30), int(np.exp(rng.uniform(2, 5)))
    for radius in np.sort(size * rng.uniform(0.002, 1, shape_count) ** 2 + 8)[::-1]:
        mask = _draw_shape_mask(rng, canvas_size, radius)
        image.paste(draw_texture(int(np.exp(rng.uniform(1, 5.3))), rng.uniform(3, 35)), mask=mask)
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.5))).reduce(2)


def _draw_shape_mask(rng: np.random.Generator, size: int, radius: float) -> Image.Image:
    mask = Image.new("L", (size, size))
    draw, center = ImageDraw.Draw(mask), rng.uniform(0, size, 2)
    half_size = radius * rng.uniform(0.3, 1, 2)
    box = [*(center - half_size), *(center + half_size)]
    match rng.integers(5):
        case 0:
            draw.ellipse(box, 255)
        case 1:
            draw.rectangle(box, 255)
        case 2:
            draw.polygon((center + radius * rng.normal(size=(4, 2))).ravel().tolist(), 255)
        case 3:
            points = center + 2 * radius * rng.normal(size=(3, 2))
            draw.line(points.ravel().tolist(), 255, int(rng.integers(1, 8)))
        case _:
            word = "".join(rng.choice([*ascii_letters, *digits], _WORD_LENGTH))
            draw.text((box[0], box[1]), word, 255, font_size=int(10 + radius / 3))
    return mask
