"""Seeded procedural batik patterns: the built-in sample, and calibration data for model export.

A motif function maps coordinate grids, in units of the pattern's period, to values in [0, 1].
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

PixelGrid = np.ndarray
_TAU = 2 * np.pi
_SUPERSAMPLING_FACTOR = 2


def _to_cell_polar_coordinates(x: PixelGrid, y: PixelGrid) -> tuple[PixelGrid, PixelGrid]:
    """Return the radius and the angle relative to the center of the enclosing unit cell."""
    x_offset, y_offset = x % 1 - 0.5, y % 1 - 0.5
    return np.hypot(x_offset, y_offset), np.arctan2(y_offset, x_offset)


def _render_kawung(x: PixelGrid, y: PixelGrid) -> PixelGrid:
    first_radius, _ = _to_cell_polar_coordinates(x, y + 0.5)
    second_radius, _ = _to_cell_polar_coordinates(x + 0.5, y)
    return np.clip((0.53 - np.maximum(first_radius, second_radius)) * 6.5, 0, 1)


def _render_parang(x: PixelGrid, y: PixelGrid) -> PixelGrid:
    stripe_phase = (x + y + 0.13 * np.sin(_TAU * 1.5 * (x - y))) % 1
    return np.asarray(np.abs(2 * stripe_phase - 1) * (0.85 + 0.15 * np.cos(_TAU * 3 * (x - y))))


def _render_truntum(x: PixelGrid, y: PixelGrid) -> PixelGrid:
    radius, angle = _to_cell_polar_coordinates(1.4 * x + 0.5 * np.floor(1.4 * y), 1.4 * y)
    return np.clip(1.25 - radius / (0.26 + 0.11 * np.cos(8 * angle)), 0, 1)


def _render_ceplok(x: PixelGrid, y: PixelGrid) -> PixelGrid:
    radius, angle = _to_cell_polar_coordinates(0.7 * x, 0.7 * y)
    return np.asarray(0.5 + 0.5 * np.cos(26 * radius * (1 + 0.22 * np.cos(4 * angle))))


def _render_tumpal(x: PixelGrid, y: PixelGrid) -> PixelGrid:
    return np.asarray((0.7 * y % 1 + np.abs(2 * (1.2 * x % 1) - 1)) % 1)


def _render_megamendung(x: PixelGrid, y: PixelGrid) -> PixelGrid:
    row = np.floor(y)
    return np.asarray((y + 0.55 * np.abs(np.sin(np.pi * (0.8 * x + 0.5 * row)))) % 1)


BATIK_MOTIFS: dict[str, Callable[[PixelGrid, PixelGrid], PixelGrid]] = {
    "kawung": _render_kawung,
    "parang": _render_parang,
    "truntum": _render_truntum,
    "ceplok": _render_ceplok,
    "tumpal": _render_tumpal,
    "megamendung": _render_megamendung,
}
BATIK_PALETTES = {
    "soga": ((46, 26, 16), (134, 78, 36), (208, 160, 92), (243, 228, 196)),
    "indigo": ((14, 24, 62), (36, 72, 138), (132, 168, 208), (238, 240, 234)),
    "madder": ((70, 12, 22), (166, 42, 40), (226, 146, 84), (248, 232, 208)),
    "jade": ((12, 44, 40), (30, 112, 92), (206, 172, 70), (240, 234, 208)),
}


def draw_batik_pattern(
    motif: str, palette: np.ndarray, generator: np.random.Generator, size: int = 256
) -> Image.Image:
    """Draw `motif` with a random scale, rotation, offset, sinusoidal warp and noise.

    `palette` has one RGB color per row. The result is `size` x `size` pixels.
    """
    grid_size = _SUPERSAMPLING_FACTOR * size
    v, u = np.mgrid[:grid_size, :grid_size].astype(np.float32) / grid_size
    period_count, rotation = generator.uniform(3, 4.5), generator.uniform(-0.1, 0.1)
    x_offset, y_offset, phase = generator.random(3).tolist()
    x = period_count * (u + rotation * v) + x_offset + 0.03 * np.sin(_TAU * (2 * v + phase))
    y = period_count * (v - rotation * u) + y_offset + 0.03 * np.sin(_TAU * (2 * u - phase))
    color_count = len(palette)
    color_indices = np.minimum(BATIK_MOTIFS[motif](x, y) * color_count, color_count - 1).astype(int)
    image = Image.fromarray(palette.astype(np.uint8)[color_indices]).reduce(_SUPERSAMPLING_FACTOR)
    noisy_pixels = np.asarray(image) * generator.normal(1, 0.04, (size, size, 1))
    return Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8))


def write_sample_images(
    output_directory: Path, variant_count: int = 4, size: int = 256, seed: int = 0
) -> int:
    """Write a subdirectory for each motif, with `variant_count` JPEGs in each palette.

    Returns the number of images.
    """
    generator = np.random.default_rng(seed)
    for motif in BATIK_MOTIFS:
        motif_directory = output_directory / motif
        motif_directory.mkdir(parents=True, exist_ok=True)
        for palette_name, palette in BATIK_PALETTES.items():
            for variant in range(1, variant_count + 1):
                image = draw_batik_pattern(motif, np.array(palette), generator, size)
                image.save(motif_directory / f"generated-{palette_name}-{variant}.jpg", quality=90)
    return len(BATIK_MOTIFS) * len(BATIK_PALETTES) * variant_count
