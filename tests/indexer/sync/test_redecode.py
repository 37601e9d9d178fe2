"""Files that decode differently after an upgrade, or with other bands."""

import shutil

import numpy as np
import pytest

from harness.formats import encode_camera_jpeg, encode_tiff
from harness.images import encode_image, make_noise_image, make_png, write_files
from harness.programs import PROJECT_ROOT, run_cli
from serupa.collection import Collection
from serupa.errors import UnreadableImageError
from serupa.indexer.embedding.image_processor import ImageProcessor
from serupa.messages import Interface, format_message
from serupa.models.imaging import profiles
from tests.support.collections import get_counts, get_images_by_path, index_images, upload_image

MISDECODED_PATHS = {"infrared.tif", "fade.gif", "thumbnail.tif", "dark.tif", "uploaded.tif"}


def make_six_band_tiff(seed):
    """Bands 1 to 3 are the noise image of `seed`, and bands 4 to 6 that of `seed + 1`."""
    pixels = np.dstack([make_noise_image(seed), make_noise_image(seed + 1)])
    return encode_tiff(pixels, photometric="minisblack", planarconfig="contig")


def test_indexing_reembeds_the_files_that_format_1_misdecoded(tmp_path, embed_calls):
    fixture = shutil.copytree(
        PROJECT_ROOT / "tests/fixtures/format-1/misread", tmp_path / "fixture"
    )
    with Collection(fixture / "collection") as collection:
        old_images, (_, old_vectors) = get_images_by_path(collection), collection.vectors()
        report = index_images(collection, fixture / "images")
        assert get_counts(report) == {"added": 2, "changed": 5, "removed": 1}
        new_images = get_images_by_path(collection)
        assert new_images.keys() - old_images.keys() == {"bands.tif", "new kind.jxl"}
        assert collection.list_skipped().keys() == {"cut.heic", "drawing.svg"}
        assert len(embed_calls) == len(MISDECODED_PATHS) + 2

        new_vectors = dict(zip(*collection.vectors(), strict=True))
        for (path, image), old_vector in zip(old_images.items(), old_vectors, strict=True):
            if path != "cut.heic":
                assert new_images[path].id == image.id
                is_unchanged = np.array_equal(new_vectors[image.id], old_vector)
                assert is_unchanged == (path not in MISDECODED_PATHS)
                with collection.media.open_original(image.id).file as file:
                    hit = collection.search(file.read())[0]
                assert (hit.id, hit.distance) == (image.id, 0)
        revision = collection.get_info().revision
        assert get_counts(index_images(collection, fixture / "images")) == {}
        assert collection.get_info().revision == revision


def test_changing_bands_reembeds_only_multiband_files(collection, tmp_path, embed_calls):
    files = {
        "a/1.tif": make_six_band_tiff(10),
        "2.png": 2,
        "3.tif": encode_image(make_noise_image(3), "TIFF"),
    }
    directory = write_files(tmp_path / "images", files)
    index_images(collection, directory)
    upload_id = upload_image(collection, make_six_band_tiff(20)).id
    assert collection.search(make_png(10))[0].distance == 0
    (directory / "a/1.tif").rename(tmp_path / "backup")
    embed_calls.clear()
    assert collection.index(directory, bands=(4, 5, 6)).changed == 1
    (tmp_path / "backup").rename(directory / "a/1.tif")
    assert get_counts(collection.index(directory)) == {"changed": 1}
    assert len(embed_calls) == 2
    assert collection.get_info().bands == "4,5,6"
    for query, image_id in ((make_png(11), 3), (files["a/1.tif"], 3), (make_png(21), upload_id)):
        assert [hit.id for hit in collection.search(query, max_distance=0)] == [image_id]
    assert get_counts(collection.index(directory, bands=())) == {"changed": 2}


def test_a_jpeg_whose_color_space_was_ignored_is_reembedded(collection, tmp_path, monkeypatch):
    adobe_rgb_jpeg = encode_camera_jpeg(make_noise_image(1), 0xFFFF, "R03")
    files = {"1.jpg": adobe_rgb_jpeg, "2.jpg": encode_image(make_noise_image(2), "JPEG")}
    directory = write_files(tmp_path / "images", files)
    with monkeypatch.context() as patch:
        patch.setattr(profiles, "_declares_adobe_rgb", lambda image: False)
        index_images(collection, directory)
    assert collection.search(adobe_rgb_jpeg)[0].distance > 0
    # Changing the bands decodes every file again, as an upgrade does.
    assert get_counts(collection.index(directory, bands=(4,))) == {"changed": 1}
    assert collection.search(adobe_rgb_jpeg)[0].distance == 0


def test_removing_most_images_as_undecodable_requires_prune(
    collection, indexed_directory, monkeypatch
):
    def fail_to_decode(*arguments):
        raise UnreadableImageError("The file is corrupt.")

    monkeypatch.setattr(ImageProcessor, "process_file_if_changed", fail_to_decode)
    report = collection.index(indexed_directory, bands=(4,))
    assert (report.removed, report.images) == (0, 9)
    assert format_message(report.withheld, Interface.CLI).endswith("run again with --prune.")
    assert get_counts(collection.index(indexed_directory, prune=True)) == {"removed": 9}
    assert set(collection.list_skipped().values()) == {"The file is corrupt."}


@pytest.mark.slow
def test_the_cli_counts_and_names_unsupported_formats(tmp_path):
    files = {
        "1.png": 1,
        "plan.pdf": b"%PDF-1.7",
        "logo.svgz": b"\x1f\x8b",
        "no extension": b"<svg/>",
        "a.html": b"<p>",
    }
    write_files(tmp_path / "images", files)
    result = run_cli("index", "images", "--encoder", "lbp", cwd=tmp_path)
    assert "3 skipped" in result.stdout
    for line, format_name in zip(result.stderr.splitlines(), ("SVG", "SVG", "PDF"), strict=True):
        assert format_name in line
    result = run_cli("index", "images", "--bands", "0,1", expect_success=False, cwd=tmp_path)
    assert "bands:" in result.stderr
