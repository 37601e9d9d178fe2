"""Region geometry, and searching for an image by a crop of it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps

from harness.images import encode_image, make_collage, make_noise_image, make_png, write_files
from serupa.collection import Collection
from serupa.indexer.embedding.regions import compute_region_boxes
from serupa.indexer.vectors.ids import MAX_REGIONS
from tests.support.collections import get_images_by_path, index_images, upload_image

IMAGE_SIZE = (240, 180)


def assert_exact_match(hit, record, region):
    assert (hit.id, hit.path) == (record.id, record.path)
    assert (hit.distance, hit.plain_distance, hit.region) == (0, 0, region)


@given(st.integers(1, 1500), st.integers(1, 1500))
def test_regions_are_within_bounds_and_cover_the_image(width, height):
    full_box, *region_boxes = compute_region_boxes(width, height)
    assert full_box == (0, 0, width, height)
    assert len(region_boxes) < MAX_REGIONS
    coverage = np.zeros((height, width), bool)
    for x, y, w, h in region_boxes:
        assert 0 <= x <= width - w
        assert 0 <= y <= height - h
        coverage[y : y + h, x : x + w] = True
    assert coverage.all() or min(width, height) < 34


@pytest.mark.parametrize("angle", [0, 90, 180, 270])
def test_regions_can_be_added_later_and_match_a_rotated_crop(collection, tmp_path, angle):
    files = {f"{seed % 2}/{seed}.png": make_png(seed, IMAGE_SIZE) for seed in range(5)}
    image_directory = write_files(tmp_path / "images", files)
    index_images(collection, image_directory)
    original_records = get_images_by_path(collection)
    assert collection.search(make_png(3, IMAGE_SIZE))[0].region is None
    index_images(collection, image_directory, regions=True)
    upload = upload_image(collection, make_png(9, IMAGE_SIZE))

    x, y, w, h = box = compute_region_boxes(*IMAGE_SIZE)[20]
    for seed, record in ((3, original_records["1/3.png"]), (9, upload)):
        crop = make_noise_image(seed, IMAGE_SIZE).crop((x, y, x + w, y + h))
        query = encode_image(crop.rotate(angle, expand=True))
        hits = collection.search(query)
        assert_exact_match(hits[0], record, box)
        assert len({hit.id for hit in hits}) == len(hits) == 6
        full_image_hit = collection.search(make_png(seed, IMAGE_SIZE))[0]
        assert_exact_match(full_image_hit, record, (0, 0, *IMAGE_SIZE))

    assert {hit.label for hit in collection.search(query, label="0")} == {"0"}
    collection.remove(upload.id)
    (image_directory / "0/0.png").unlink()
    index_images(collection, image_directory)
    assert len(collection.search(query)) == 4
    assert collection.get_info().regions


@pytest.mark.pretrained
def test_regions_and_rotations_lie_within_a_border(collection, tmp_path):
    content = make_collage(0, (320, 320))
    files = {"scan.png": encode_image(ImageOps.expand(content, 160)), "other.png": 1}
    index_images(collection, write_files(tmp_path / "images", files), "texture", regions=True)
    x, y, w, h = compute_region_boxes(320, 320)[7]
    hit = collection.search(content.crop((x, y, x + w, y + h)))[0]
    assert (hit.path, hit.region) == ("scan.png", (160 + x, 160 + y, w, h))
    assert collection.search(files["scan.png"])[0].distance == 0


@pytest.mark.pretrained
def test_real_fragments_match_their_source_images(tmp_path, data):
    names = [f"{number:03}.jpg" for number in range(1, 200, 8)]
    files = {name: (data / "fragments/cloths" / name).read_bytes() for name in names}
    with Collection(tmp_path / "collection") as collection:
        index_images(collection, write_files(tmp_path / "cloths", files), "texture", regions=True)
        top_hits = [collection.search(data / "fragments/queries" / name)[0] for name in names]
    assert [hit.path for hit in top_hits] == names
