"""A program with settings of its own, which Serupa must neither change nor depend on."""

import csv
import gc
import logging
import os
import signal
import sys
import warnings

import faiss
import pillow_heif
import pytest
from PIL import Image, ImageFile, TiffImagePlugin

Image.MAX_IMAGE_PIXELS = 1000
Image.init()
faiss.omp_set_num_threads(3)


def get_global_settings():
    return [
        (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, TiffImagePlugin.READ_LIBTIFF),
        (list(Image.ID), pillow_heif.options.THUMBNAILS),
        [rule for rule in warnings.filters if "PIL" in str(rule)],
        [(log.level, list(log.handlers)) for log in map(logging.getLogger, ("", "PIL", "serupa"))],
        (csv.field_size_limit(), gc.get_threshold(), faiss.omp_get_max_threads()),
        (list(sys.path), signal.getsignal(signal.SIGINT), os.getcwd()),
    ]


before = get_global_settings()
import serupa  # noqa: E402

with serupa.Collection() as collection:
    report = collection.index("images", encoder="lbp", metadata="m.csv")
    assert (report.added, report.skipped) == (16, 0), collection.status().skipped
    assert collection.search("images/HEIF.img")[0].distance == 0
    assert collection.duplicates()
assert get_global_settings() == before
with pytest.raises(Image.DecompressionBombError):
    Image.open("images/TIFF.img")
