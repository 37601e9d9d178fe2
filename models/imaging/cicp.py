"""Converts color spaces given by CICP to sRGB: wide gamuts, linear light and HDR.

CICP (coding-independent code points, ITU-T H.273) identifies a color space without an ICC profile.
HDR uses the perceptual quantizer (PQ) and hybrid log-gamma (HLG) transfer functions of ITU-R
BT.2100, and the reference white of BT.2408.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

PRIMARIES_DISPLAY_P3 = 12
_PRIMARIES_BT2020 = 9
_TRANSFER_LINEAR, _TRANSFER_PQ, _TRANSFER_HLG = 8, 16, 18
_TO_SRGB_MATRICES = {
    _PRIMARIES_BT2020: [
        [1.6605, -0.5876, -0.0728],
        [-0.1246, 1.1329, -0.0083],
        [-0.0182, -0.1006, 1.1187],
    ],
    PRIMARIES_DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
_BT2020_LUMINANCE_WEIGHTS = np.array([0.2627, 0.6780, 0.0593], np.float32)
_REFERENCE_WHITE_NITS, _HLG_PEAK_NITS, _PQ_PEAK_NITS = 203, 1000, 10_000
_TONE_MAPPING_KNEE = 0.75
"""The fraction of reference white up to which tone mapping is the identity."""
_PEAK_PERCENTILE = 99.9
_SAMPLE_GRID_SIZE = 256
_ROW_BATCH_SIZE = 256


class CicpColorSpace(NamedTuple):
    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_TRANSFER_PQ, _TRANSFER_HLG)


def parse_cicp_color_space(primaries: int, transfer: int) -> CicpColorSpace | None:
    """Return the color space of the two code points, or None if it is treated as sRGB."""
    needs_conversion = (
        transfer in (_TRANSFER_LINEAR, _TRANSFER_PQ, _TRANSFER_HLG)
        or primaries in _TO_SRGB_MATRICES
    )
    return CicpColorSpace(primaries, transfer) if needs_conversion else None


def convert_cicp_to_srgb(image: Image.Image, color_space: CicpColorSpace) -> Image.Image:
    """Convert `image` from `color_space` to sRGB, and tone-map HDR highlights."""
    pixels = np.array(image.convert("RGB"))
    row_step, column_step = (length // _SAMPLE_GRID_SIZE + 1 for length in pixels.shape[:2])
    sample = _convert_to_linear_srgb(pixels[::row_step, ::column_step], color_space)
    peak = float(np.percentile(sample, _PEAK_PERCENTILE)) if color_space.is_hdr else 1
    for top in range(0, len(pixels), _ROW_BATCH_SIZE):
        strip = pixels[top : top + _ROW_BATCH_SIZE]
        linear = _apply_tone_mapping(_convert_to_linear_srgb(strip, color_space), peak)
        srgb = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
        strip[:] = (255 * srgb).round()
    return Image.fromarray(pixels)


def _apply_tone_mapping(linear: np.ndarray, peak: float) -> np.ndarray:
    """Compress the range from the knee to `peak` with the extended Reinhard operator."""
    knee = _TONE_MAPPING_KNEE
    headroom = (max(1, peak) - knee) / (1 - knee)
    excess = (linear - knee).clip(0) / (1 - knee)
    compressed = excess * (1 + excess / headroom**2) / (1 + excess)
    return (np.minimum(linear, knee) + (1 - knee) * compressed).clip(0, 1)


def _convert_to_linear_srgb(pixels: np.ndarray, color_space: CicpColorSpace) -> np.ndarray:
    """Convert uint8 `pixels` to linear light with sRGB primaries, where reference white is 1."""
    signal = np.arange(256, dtype=np.float32) / 255  # Each curve is applied as a lookup table.
    if color_space.transfer == _TRANSFER_PQ:
        power = signal ** (32 / 2523)
        ratio = (power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)
        nits = _PQ_PEAK_NITS * ratio ** (8192 / 1305)
        linear = nits[pixels] / _REFERENCE_WHITE_NITS
    elif color_space.transfer == _TRANSFER_HLG:
        # The inverse OETF, and then the OOTF with a system gamma of 1.2.
        log_segment = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene_light = np.where(signal <= 0.5, signal**2 / 3, log_segment)[pixels]
        luminance = scene_light @ _BT2020_LUMINANCE_WEIGHTS
        linear = _HLG_PEAK_NITS / _REFERENCE_WHITE_NITS * scene_light * luminance[..., None] ** 0.2
    elif color_space.transfer == _TRANSFER_LINEAR:
        linear = signal[pixels]
    else:  # Still images that use the sRGB curve are often tagged with a video transfer function.
        power_segment = ((signal + 0.055) / 1.055) ** 2.4
        linear = np.where(signal <= 0.04045, signal / 12.92, power_segment)[pixels]
    matrix = np.array(_TO_SRGB_MATRICES.get(color_space.primaries, np.eye(3)), np.float32)
    return (linear @ matrix.T).clip(0)
