"""Storing feedback, and following its right image through changes."""

from io import BytesIO

import pytest
from PIL import Image

from harness.images import encode_image, make_collage, write_files
from serupa import InvalidValueError, NotFoundError, SerupaError, UnreadableImageError
from tests.support.collections import get_images_by_path
from tests.support.feedback import PRODUCT_COUNT, index_catalogue, make_photograph

PHOTOGRAPH = make_photograph(3, 0)


@pytest.fixture
def shop(collection, tmp_path):
    return index_catalogue(collection, tmp_path)


def list_answers(collection):
    return [(item.image_id, item.key, item.label) for item in collection.list_feedback()]


def test_the_stored_copy_is_small_upright_and_without_exif(shop):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x013B: "A customer"})
    record = shop.add_feedback(encode_image(make_collage(0, (1200, 600)), "JPEG", exif=exif), 1)
    jpeg = shop.get_feedback_photograph(record.id)
    assert Image.open(BytesIO(jpeg)).size == (224, 448)
    assert b"Exif" not in jpeg
    assert b"customer" not in jpeg


def test_feedback_is_no_image_of_the_collection(shop):
    shop.add_feedback(PHOTOGRAPH, label="3")
    hits = shop.search(PHOTOGRAPH, k=100)
    assert len(hits) == shop.get_info().images == PRODUCT_COUNT
    assert hits[0].distance > 0


def test_the_same_photograph_and_box_replace_their_answer(shop):
    first = shop.add_feedback(PHOTOGRAPH, label="4")
    assert shop.add_feedback(PHOTOGRAPH).id == first.id
    shop.add_feedback(PHOTOGRAPH, label="3", box=(0, 0, 48, 48))
    assert list_answers(shop) == [(None, None, None), (None, None, "3")]


def test_feedback_follows_a_move_and_then_the_last_label(shop, tmp_path):
    image = get_images_by_path(shop)["3/None.png"]
    shop.add_feedback(PHOTOGRAPH, image.id)
    moved_path = (tmp_path / "catalogue/3").rename(tmp_path / "catalogue/renamed")
    shop.index()
    assert list_answers(shop) == [(image.id, None, "renamed")]
    shop.remove(image.id)
    assert shop.tune_ranking().unusable == 1
    write_files(moved_path, {"new.png": make_photograph(3, 1)})
    shop.index()
    assert list_answers(shop) == [(None, None, "renamed")]
    assert shop.tune_ranking().confirmations == 1


def test_feedback_follows_a_key_and_not_its_label(shop):
    upload = shop.add(make_photograph(90), key="SKU-1", label="3")
    shop.add_feedback(PHOTOGRAPH, key="SKU-1")
    shop.remove(upload.id)
    assert shop.tune_ranking().unusable == 1
    successor = shop.add(make_photograph(91), key="SKU-1")
    assert list_answers(shop) == [(successor.id, "SKU-1", None)]
    assert shop.tune_ranking().confirmations == 1


def test_erasing_is_atomic_and_never_reuses_an_id(shop):
    ids = [shop.add_feedback(make_photograph(3, seed), 1).id for seed in range(3)]
    with pytest.raises(NotFoundError, match="feedback 99"):
        shop.remove_feedback([ids[0], 99])
    assert shop.remove_feedback(ids[1]) == 1
    assert [item.id for item in shop.list_feedback()] == [ids[0], ids[2]]
    with pytest.raises(NotFoundError):
        shop.get_feedback_photograph(ids[1])
    assert shop.clear_feedback() == 2
    assert shop.add_feedback(make_photograph(3, 2), 1).id > ids[2]


def test_bad_feedback_stores_nothing(shop):
    for answer in ({"image_id": 999}, {"key": "none"}, {"label": "none"}, {"label": ""}):
        with pytest.raises(NotFoundError):
            shop.add_feedback(PHOTOGRAPH, **answer)
    with pytest.raises(InvalidValueError, match="not both"):
        shop.add_feedback(PHOTOGRAPH, 1, label="3")
    with pytest.raises(UnreadableImageError):
        shop.add_feedback(b"not an image", 1)
    assert shop.list_feedback() == []


def test_a_directory_skips_what_has_no_known_label(shop, tmp_path, caplog):
    files = {"typo/a.png": PHOTOGRAPH, "b.png": make_photograph(3, 1)}
    directory = write_files(tmp_path / "feedback", files)
    with pytest.raises(SerupaError, match="named after a label"):
        shop.add_feedback_directory(directory)
    assert "No image has the label 'typo'" in caplog.text
    write_files(directory, {"3/c.png": make_photograph(3, 2)})
    assert shop.add_feedback_directory(directory) == shop.add_feedback_directory(directory) == 1
    assert list_answers(shop) == [(None, None, "3")]
