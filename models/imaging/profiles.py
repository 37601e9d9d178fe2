"""ICC profiles, either embedded or identified by EXIF tags."""

from contextlib import suppress
from functools import cache
from typing import Literal

from PIL import Image
from PIL.ExifTags import IFD, Base, Interop

MAX_ICC_PROFILE_BYTES = 4 << 20
ADOBE_RGB_INTEROP_INDEX = b"R03"
"""The value of EXIF's InteropIndex tag for Adobe RGB."""
_EXIF_COLOR_SPACE_UNCALIBRATED = 0xFFFF


def get_icc_profile(image: Image.Image) -> bytes | None:
    """Return the embedded profile of `image`, or else Adobe RGB if its EXIF specifies that."""
    if icc_profile := image.info.get("icc_profile"):
        return icc_profile
    return _create_adobe_rgb_profile() if _declares_adobe_rgb(image) else None


def _declares_adobe_rgb(image: Image.Image) -> bool:
    """Return whether EXIF specifies Adobe RGB, for which cameras embed no profile."""
    with suppress(Exception):  # Missing or corrupt EXIF raises many exception types.
        if ADOBE_RGB_INTEROP_INDEX in image.info["exif"]:  # Avoids parsing in most files.
            exif = image.getexif()
            color_space = exif.get_ifd(IFD.Exif)[Base.ColorSpace]
            interop_index = exif.get_ifd(IFD.Interop)[Interop.InteropIndex]
            return (
                color_space == _EXIF_COLOR_SPACE_UNCALIBRATED
                and interop_index == ADOBE_RGB_INTEROP_INDEX.decode()
            )
    return False


def is_profile_for_color_space(
    color_space: Literal[b"CMYK", b"GRAY"], icc_profile: bytes | None
) -> bool:
    """Return whether the header of `icc_profile` has the signature `color_space`."""
    return icc_profile is not None and icc_profile[16:20] == color_space


@cache
def _create_adobe_rgb_profile() -> bytes:
    import imagecodecs

    return imagecodecs.cms_profile("adobergb")
