"""Trimming a plain border."""

from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from harness.images import make_collage, make_noise_image
from harness.scenes import make_scan
from serupa.models.imaging.border import trim_border

CONTENT = make_collage(0, (300, 250))


@settings(max_examples=20)
@given(
    margins=st.tuples(*[st.integers(20, 150)] * 4),
    color=st.sampled_from(["black", "white", "lime"]),
    is_letterboxed=st.booleans(),
)
def test_plain_margins_are_removed(margins, color, is_letterboxed):
    if is_letterboxed:
        margins, color = (0, margins[1], 0, margins[3]), color.replace("lime", "gray")
    trimmed = trim_border(ImageOps.expand(CONTENT, margins, color))
    assert trimmed.size == pytest.approx(CONTENT.size, abs=8)
    expected_mean = np.mean(CONTENT, axis=(0, 1))
    assert np.mean(trimmed, axis=(0, 1)) == pytest.approx(expected_mean, abs=8)


@pytest.mark.parametrize("seed", range(3))
def test_a_scan_loses_its_ground_and_color_bar(seed):
    scan = Image.open(BytesIO(make_scan(CONTENT, np.random.default_rng(seed))))
    width, height = trim_border(scan).size
    assert width * height / (scan.width * scan.height) == pytest.approx(0.4, abs=0.03)


@pytest.mark.parametrize("degrees", [-3, 2, 3])
def test_a_skewed_scan_is_trimmed_to_its_bounding_box(degrees):
    content = CONTENT.rotate(degrees, expand=True, fillcolor="white")
    assert trim_border(ImageOps.expand(content, 90, "white")).size == pytest.approx(
        content.size, abs=8
    )


def test_black_bars_are_removed_from_a_dark_image():
    content = Image.new("RGB", (400, 300), (8, 10, 6))
    content.paste(make_collage(0, (90, 90)), (150, 100))
    letterboxed = ImageOps.expand(content, (0, 80), "black")
    assert trim_border(letterboxed).size == pytest.approx(content.size, abs=8)


def test_a_headline_and_colored_stripes_are_kept_but_a_small_label_is_not():
    poster, scan = (ImageOps.expand(CONTENT, (30, 100), "white") for _ in range(2))
    ImageDraw.Draw(poster).text((30, 15), "MISSING", "red", font_size=60)
    ImageDraw.Draw(scan).text((30, 400), "1987.12", "black", font_size=16)
    flag = ImageOps.expand(CONTENT, (0, 60), "red")
    assert trim_border(poster) is poster
    assert trim_border(flag) is flag
    assert trim_border(scan).size == pytest.approx(CONTENT.size, abs=8)


def test_anything_but_a_detailed_rectangle_is_left_as_it_is():
    disc, square = Image.new("RGB", (500, 500), "white"), Image.new("RGB", (500, 500), "white")
    mask = Image.new("L", CONTENT.size)
    ImageDraw.Draw(mask).ellipse((0, 0, *CONTENT.size), fill=255)
    disc.paste(CONTENT, (100, 100), mask)
    square.paste("red", (100, 100, 400, 400))
    pair = ImageOps.expand(CONTENT, (30, 30, 260, 30), "white")
    pair.paste(make_collage(1, (170, 170)), (380, 60))
    blanks = [Image.new("RGB", size, "teal") for size in ((1, 1), (900, 2), (50, 50))]
    for image in (disc, square, pair, CONTENT, make_noise_image(0), *blanks):
        assert trim_border(image) is image
