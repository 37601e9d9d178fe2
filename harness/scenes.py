"""Composites an image, in perspective, into another photograph."""

import cv2
import numpy as np
from PIL import Image

from harness.images import encode_image

_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)


def make_scene(image, background, generator, size=(800, 600)):
    """Return a JPEG of which `image` fills 15 to 40%, at any angle, and the image's corners."""
    corners = _choose_corners(generator, size)
    pixels = np.asarray(image.convert("RGB"), np.float32)
    scale = np.sqrt(cv2.contourArea(corners) / (image.width * image.height))
    pixels = cv2.GaussianBlur(pixels, (0, 0), 0.4 / scale)
    homography = cv2.getPerspectiveTransform(_SQUARE * np.float32(image.size), corners)
    mask = cv2.warpPerspective(np.ones_like(pixels), homography, size)
    gain = generator.uniform(0.75, 1.15) * generator.uniform(0.93, 1.07, 3)
    background_pixels = np.asarray(background.convert("RGB").resize(size, Image.Resampling.BICUBIC))
    composite = cv2.warpPerspective(pixels, homography, size) * gain + background_pixels * (
        1 - mask
    )
    composite += generator.normal(0, 3, composite.shape)
    return encode_image(Image.fromarray(composite.clip(0, 255).astype(np.uint8)), "JPEG"), corners


def _choose_corners(generator, size):
    area_fraction = generator.uniform(0.15, 0.4)
    while True:
        angle = generator.uniform(0, 2 * np.pi)
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        corners = np.float32((_SQUARE + generator.uniform(-0.15, 0.15, (4, 2))) @ rotation)
        corners -= corners.min(0)
        corners *= np.sqrt(area_fraction * size[0] * size[1] / cv2.contourArea(corners))
        if (corners.max(0) <= size).all():
            return np.float32(corners + generator.uniform(0, size - corners.max(0)))


def make_scan(image, generator, size=(900, 700)):
    """Return a JPEG of which `image` fills 40%, on a dark ground and beside a color bar."""
    ground = generator.normal(generator.uniform(15, 45), 2, (size[1], size[0], 3))
    scan = Image.fromarray(ground.clip(0, 255).astype(np.uint8))
    scale = min(np.sqrt(0.4 * size[0] * size[1] / (image.width * image.height)), 560 / image.height)
    image = image.convert("RGBA").resize((round(scale * image.width), round(scale * image.height)))
    image = image.rotate(generator.uniform(-1, 1), Image.Resampling.BICUBIC, expand=True)
    scan.paste(image, ((size[0] - image.width) // 2, (size[1] - 70 - image.height) // 2), image)
    for index, color in enumerate(("red", "lime", "blue", "cyan", "magenta", "yellow", "white")):
        scan.paste(color, (240 + 60 * index, size[1] - 70, 300 + 60 * index, size[1] - 25))
    return encode_image(scan, "JPEG", quality=90)
