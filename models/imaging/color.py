"""Converts Pillow's 8-bit modes to opaque sRGB: color management and alpha compositing."""

from functools import lru_cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageCms

from serupa.models.imaging.cicp import CicpColorSpace, convert_cicp_to_srgb
from serupa.models.imaging.profiles import is_profile_for_color_space

_NEAR_WHITE_THRESHOLD = 224
_DARK_BACKGROUND = (64, 64, 64)


def convert_to_resizable_mode(image: Image.Image) -> Image.Image:
    """Convert `image` to a mode whose values can be interpolated: L, RGB, CMYK or RGBA."""
    if image.has_transparency_data:
        return image.convert("RGBA")
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def convert_to_srgb(
    image: Image.Image, icc_profile: bytes | None, cicp_color_space: CicpColorSpace | None
) -> Image.Image:
    """Convert `image` to sRGB, and composite it on a background if it has alpha.

    `icc_profile` takes precedence over `cicp_color_space`, unless that is HDR.
    """
    alpha = None
    if image.mode == "RGBA":
        image, alpha = image.convert("RGB"), image.getchannel("A")
        if (
            is_profile_for_color_space(b"GRAY", icc_profile)
            and not np.ptp(np.asarray(image), axis=2).any()
        ):
            image = image.convert("L")
    if cicp_color_space and (cicp_color_space.is_hdr or not icc_profile):
        image = convert_cicp_to_srgb(image, cicp_color_space)
    elif icc_profile and (transform := _build_srgb_transform(icc_profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if alpha is None else _composite_on_background(image, alpha)


def _composite_on_background(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """Composite `image` on white, or on dark gray if the result would be nearly all white."""
    composite = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    if np.asarray(composite).min() < _NEAR_WHITE_THRESHOLD:
        return composite
    return Image.composite(image, Image.new("RGB", image.size, _DARK_BACKGROUND), alpha)


@lru_cache(maxsize=8)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `icc_profile` is corrupt or doesn't match `mode`; viewers ignore it too."""
    try:
        source_profile = ImageCms.getOpenProfile(BytesIO(icc_profile))
        return ImageCms.buildTransform(source_profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
