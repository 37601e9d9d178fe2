"""Decodes image files to upright sRGB pixels. No other package in Serupa decodes images."""

from serupa.models.imaging.decoded_image import Box, DecodedImage
from serupa.models.imaging.decoder import Decoder, DecoderInput

__all__ = ["Box", "DecodedImage", "Decoder", "DecoderInput"]
