"""The time to decode a photograph for embedding, in each format, at 2 and at 20 megapixels."""

import imagecodecs
import numpy as np
from PIL import Image

from benchmarks.measuring import measure_median_ms, print_result, run_benchmark
from harness.formats import encode_dng, encode_psd, encode_tiff
from harness.images import encode_image
from serupa.models.imaging import Decoder

IMAGE_SIZES = ((1728, 1152), (5472, 3648))
DECODE_MIN_EDGE = 231


def iter_encoded_files(image: Image.Image):
    """Yield the name of each format, with `image` encoded in it."""
    pixels = np.asarray(image)
    pixels_16_bit = pixels.astype(np.uint16) * 16
    tiff_options = {"tile": (256, 256), "compression": "zlib"}
    multiband_options = tiff_options | {"photometric": "minisblack", "planarconfig": "contig"}
    overviews = [(np.asarray(image.reduce(factor)), {"subfiletype": 1}) for factor in (2, 4, 8, 16)]
    yield "JPEG", encode_image(image, "JPEG", quality=90)
    yield "JPEG without its end marker", encode_image(image, "JPEG", quality=90)[:-2]
    yield "TIFF", encode_tiff(pixels, **tiff_options)
    yield "TIFF pyramid", encode_tiff(pixels, *overviews, **tiff_options)
    yield "TIFF, 16 bits", encode_tiff(pixels_16_bit, **tiff_options)
    yield "TIFF, 12 bands", encode_tiff(np.tile(pixels_16_bit, 4), **multiband_options)
    yield "JPEG 2000", encode_image(image, "JPEG2000", quality_layers=[10])
    yield "JPEG XL", imagecodecs.jpegxl_encode(pixels, distance=1, effort=3)
    yield "RAW with a preview", encode_dng(image, preview=image)
    yield "RAW without a preview", encode_dng(image)
    yield "PSD", encode_psd(image)
    yield "PPM", encode_image(image, "PPM")
    yield "TGA", encode_image(image, "TGA")


def main(photograph: str):
    decoder = Decoder()
    for width, height in IMAGE_SIZES:
        print_result(f"{width} x {height}")
        image = Image.open(photograph).convert("RGB").resize((width, height))
        for format_name, content in iter_encoded_files(image):
            median_ms = measure_median_ms(
                lambda file: decoder.decode(file, DECODE_MIN_EDGE), [content] * 3
            )
            print_result(f"  {format_name}: {median_ms:.0f} ms")


if __name__ == "__main__":
    run_benchmark(main)
