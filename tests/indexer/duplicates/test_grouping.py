"""Tests duplicate detection through `Collection.duplicates`."""

import json
import random
from itertools import batched
from string import ascii_lowercase

import numpy as np
import pytest
from PIL import Image, ImageDraw

from harness.formats import encode_tiff
from harness.images import encode_image, make_noise_image, make_png, write_files
from harness.programs import run_cli
from serupa.collection import Collection
from tests.support.collections import index_images, upload_image


def list_group_paths(collection):
    return [[duplicate.path for duplicate in group] for group in collection.duplicates()]


def index_and_list_groups(tmp_path, image_directory, **options):
    with Collection(tmp_path / "collection") as collection:
        index_images(collection, image_directory, **options)
        return list_group_paths(collection)


def make_letter(seed):
    """Return a page with a fixed letterhead and random text."""
    generator, page = random.Random(seed), Image.new("RGB", (850, 1100), "white")
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 850, 150), fill="navy")
    for line_index in range(8):
        words = (
            "".join(generator.choices(ascii_lowercase, k=generator.randint(2, 9)))
            for _ in range(20)
        )
        draw.text((60, 220 + 40 * line_index), " ".join(words)[:70], fill="black", font_size=20)
    return page


def make_invoice(number):
    page = Image.new("RGB", (1240, 1754), "white")
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 1240, 200), fill="navy")
    draw.text((100, 400), "Batik, hand-drawn, one length\n" * 12, fill="black", font_size=22)
    draw.text((900, 260), f"No. {number}\n\nTotal 38.00", fill="black", font_size=18)
    return page


def make_ring_photo(stone_color):
    image = Image.new("RGB", (900, 900), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((350, 350, 550, 550), outline="silver", width=12)
    draw.ellipse((440, 340, 460, 360), fill=stone_color)
    return image


def encode_frames(image_format, *seeds):
    """Encode one frame per seed. The seed 0 gives a black frame."""
    first_frame, *other_frames = (
        make_noise_image(seed) if seed else Image.new("RGB", (64, 48)) for seed in seeds
    )
    return encode_image(first_frame, image_format, save_all=True, append_images=other_frames)


def test_transformed_copies_are_grouped_by_descending_pixel_count(collection, tmp_path):
    original = make_noise_image(1, (600, 400))
    copies = {
        f"{method.name}.jpg": encode_image(original.transpose(method), "JPEG")
        for method in Image.Transpose
    }
    copies["original.png"] = encode_image(original)
    copies["small.jpg"] = encode_image(original.resize((150, 100)), "JPEG", quality=40)
    edited = original.copy()
    ImageDraw.Draw(edited).ellipse((200, 100, 290, 190), fill="black")
    other_files = {
        "edited.png": encode_image(edited),
        "grayscale.png": encode_image(original.convert("L")),
        "identical.png": 2,
        "unrelated.png": 3,
        "red.png": encode_image(Image.new("RGB", (50, 50), "red")),
        "blue.png": encode_image(Image.new("RGB", (50, 50), "blue")),
    }
    index_images(collection, write_files(tmp_path / "images", copies | other_files))
    upload_image(collection, make_png(2), "identical upload.png")

    assert list_group_paths(collection) == [
        sorted(copies, key=lambda name: (name == "small.jpg", -len(copies[name]), name)),
        ["identical.png", "identical upload.png"],
    ]
    assert collection.get_info().images == len(copies) + len(other_files) + 1


def test_variants_of_one_motif_are_not_duplicates(tmp_path, sample):
    assert index_and_list_groups(tmp_path, sample) == []


def test_real_tiles_of_one_cloth_are_not_duplicates(tmp_path, data):
    assert index_and_list_groups(tmp_path, data / "batik97") == []


def test_letters_with_one_letterhead_are_not_duplicates(tmp_path):
    files = {f"{seed}.png": encode_image(make_letter(seed)) for seed in range(4)}
    files["copy.jpg"] = encode_image(make_letter(0).resize((425, 550)), "JPEG")
    [group] = index_and_list_groups(tmp_path, write_files(tmp_path / "images", files))
    assert sorted(group) == ["0.png", "copy.jpg"]


def test_symlinks_and_hard_links_are_not_duplicates(tmp_path):
    files = {"real/1.png": 1, "real/2.png": 2, "z copy of 2.png": 2}
    directory = write_files(tmp_path / "images", files)
    for number in (1, 2):
        (directory / f"a link {number}.png").symlink_to(f"real/{number}.png")
    (directory / "z hard link.png").hardlink_to(directory / "real/1.png")
    assert index_and_list_groups(tmp_path, directory) == [["real/2.png", "z copy of 2.png"]]


@pytest.mark.slow
def test_images_that_differ_in_a_small_region_are_not_duplicates(tmp_path):
    files = {f"invoice {n}.jpg": encode_image(make_invoice(1040 + n), "JPEG") for n in range(10)}
    for color in ("firebrick", "royalblue", "green"):
        files[f"{color}.jpg"] = encode_image(make_ring_photo(color), "JPEG")
    rotated_invoice = make_invoice(1047).resize((930, 1316)).rotate(90, expand=True)
    files["small invoice.png"] = encode_image(rotated_invoice)
    groups = index_and_list_groups(tmp_path, write_files(tmp_path / "images", files))
    assert groups == [["invoice 7.jpg", "small invoice.png"]]


def test_files_that_differ_in_a_later_frame_are_not_duplicates(tmp_path):
    files = {
        f"{last_seed}.{image_format}": encode_frames(image_format, first_seed, 9, last_seed)
        for image_format, first_seed in (("TIFF", 7), ("GIF", 0), ("WEBP", 8))
        for last_seed in (1, 2)
    }
    files["longer.TIFF"] = encode_frames("TIFF", 7, 9, 1, 3)
    files["copy.TIFF"] = files["1.TIFF"] + b"\0"
    groups = index_and_list_groups(tmp_path, write_files(tmp_path / "images", files))
    assert groups == [["copy.TIFF", "1.TIFF"]]


def test_files_that_differ_in_unrendered_data_are_not_duplicates(tmp_path):
    rgb = np.asarray(make_noise_image(1))
    infrared_bands = np.random.default_rng(0).integers(9, 240, (2, 48, 64), np.uint8)
    heights = np.float32(make_noise_image(2).convert("L"))
    files = {
        "no infrared.tif": encode_tiff(rgb),
        "no green.tif": encode_tiff(rgb * np.uint8([1, 0, 1])),
    }
    for n, band in enumerate(infrared_bands):
        files[f"infrared {n}.tif"] = encode_tiff(np.dstack([rgb, band]), photometric="rgb")
    files |= {f"heights {scale}.tif": encode_tiff(heights * scale + 9000) for scale in (1, 2)}
    files |= {f"{seed}.mpo": encode_frames("MPO", 3, seed) for seed in (4, 5)}
    directory = write_files(tmp_path / "images", files)
    assert index_and_list_groups(tmp_path, directory, bands=(1,)) == []


@pytest.mark.slow
def test_group_with_an_unavailable_original_is_unconfirmed(tmp_path):
    jpeg = encode_image(make_noise_image(1), "JPEG", quality=95)
    files = {"1.png": 1, "1.jpg": jpeg, "2.png": 2, "two.png": 2}
    image_directory = write_files(tmp_path / "images", files)
    collection_directory = tmp_path / "collection"
    run_cli("index", image_directory, "--encoder", "lbp", collection=collection_directory)

    def get_confirmed_flags():
        result = run_cli("duplicates", "--json", collection=collection_directory)
        groups = json.loads(result.stdout)["groups"]
        return [[duplicate["confirmed"] for duplicate in group] for group in groups]

    assert get_confirmed_flags() == [[True, True]] * 2
    (image_directory / "1.png").unlink()
    write_files(image_directory, {"2.png": 3})
    assert get_confirmed_flags() == [[False, False]] * 2
    with Collection(collection_directory) as collection:
        assert sorted(list_group_paths(collection)) == [["1.jpg", "1.png"], ["two.png", "2.png"]]
    assert run_cli("duplicates", collection=collection_directory).stdout.count("Unconfirmed") == 2


def test_regression_files_from_bug_reports(tmp_path, data):
    groups = index_and_list_groups(tmp_path, data / "reported")
    relevant_groups = [group for group in groups if any(path.startswith("dup-") for path in group)]
    assert relevant_groups == [["dup-smaller-first/a.jpg", "dup-smaller-first/a.small.png"]]


def make_long_screenshot(seed, size):
    """Return a page of random paragraphs and banners."""
    generator, page, top = random.Random(seed), Image.new("RGB", size, "white"), 0
    draw = ImageDraw.Draw(page)
    while top < page.height:
        height = generator.randint(60, 400)
        if generator.random() < 0.3:
            page.paste(make_noise_image(generator.randrange(999), (page.width, height)), (0, top))
        else:
            for line_top in range(top, top + height - 20, 20):
                text = "".join(generator.choices(ascii_lowercase + " ", k=generator.randint(9, 50)))
                draw.text((10, line_top), text, fill="black", font_size=14)
        top += height + 20
    return page


@pytest.mark.slow
def test_long_screenshots_are_grouped_with_their_copies(tmp_path):
    files = {}
    for seed, height in enumerate([3300, 6100, 8200, 9000, 13_700, 18_700, 18_700, 29_000, 60_000]):
        page = make_long_screenshot(seed, (400, height))
        rotated_page = page.resize((300, height * 3 // 4)).transpose(Image.Transpose.ROTATE_90)
        files[f"{seed}/a.png"] = encode_image(page, compress_level=1)
        files[f"{seed}/b.jpg"] = encode_image(page, "JPEG", quality=85)
        files[f"{seed}/c.jpg"] = encode_image(rotated_page, "JPEG", quality=85)
    groups = index_and_list_groups(tmp_path, write_files(tmp_path / "images", files))
    assert sorted(map(sorted, groups)) == [list(group) for group in batched(files, 3)]
