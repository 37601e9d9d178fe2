"""The peak memory of indexing two images at the size limit, in each format."""

import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from benchmarks.measuring import measure_serupa, print_result, run_benchmark
from harness.formats import encode_tiff
from harness.images import encode_image, make_noise_image, write_files

IMAGE_SIZE = (16_000, 16_000)
PILLOW_FORMATS: dict[str, tuple[str, str, dict]] = {
    "JPEG": ("RGB", "JPEG", {}),
    "progressive CMYK JPEG": ("CMYK", "JPEG", {"progressive": True}),
    "PNG with alpha": ("RGBA", "PNG", {"compress_level": 1}),
    "TIFF, rotated": ("RGB", "TIFF", {"tiffinfo": {274: 6}, "compression": "jpeg"}),
    "WebP": ("RGB", "WEBP", {"method": 0, "quality": 0, "lossless": True}),
    "AVIF": ("RGB", "AVIF", {"speed": 10, "quality": 20}),
}


def make_huge_image(mode: str) -> Image.Image:
    return make_noise_image(0).convert(mode).resize(IMAGE_SIZE, Image.Resampling.NEAREST)


def iter_encoded_files():
    """Yield the name of each format, with an image of IMAGE_SIZE encoded in it."""
    for name, (mode, file_format, options) in PILLOW_FORMATS.items():
        yield name, encode_image(make_huge_image(mode), file_format, **options)
    pixels = np.asarray(make_huge_image("RGB"))
    yield "float TIFF", encode_tiff(pixels.astype(np.float32), compression="zstd")
    yield "16-bit PNG, dark", imagecodecs.png_encode(pixels.astype(np.uint16), level=1)
    yield "JPEG XL", imagecodecs.jpegxl_encode(pixels, effort=1)


def main():
    for format_name, content in iter_encoded_files():
        with tempfile.TemporaryDirectory() as work_directory:
            # A trailing byte gives the second file another hash, so that both are decoded.
            files = {"0.jpg": content, "1.jpg": content + b"\0"}
            command = (
                "index",
                write_files(Path(work_directory, "images"), files),
                "--encoder",
                "lbp",
            )
            _, peak_mb = measure_serupa(*command, collection=Path(work_directory, "collection"))
        print_result(f"{format_name}: {peak_mb:.0f} MB")


if __name__ == "__main__":
    run_benchmark(main)
