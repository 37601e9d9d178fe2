"""Uploads, keys, edits and deletion by a filter, on each database."""

import pytest

import serupa
from harness.images import make_png, write_files
from serupa.indexer.embedding.image_processor import ImageProcessor
from serupa.messages import Interface, format_message

METADATA_CSV = "Photos,SKU,price,sizes\none.png; two.png,A/1,11.90,S|M\nthree.png,B,5,\n"
COLUMN_OPTIONS = {"path_column": "Photos", "key_column": "SKU", "list_columns": ["sizes"]}


@pytest.fixture
def collection(collection):
    collection.create(encoder="lbp")
    return collection


@pytest.fixture
def directory(tmp_path):
    files = {"a/one.png": 1, "a/two.png": 2, "a/three.png": 3, "b/four.png": 4}
    return write_files(tmp_path / "images", files)


@pytest.fixture
def index_metadata(collection, directory, write_metadata):
    """A function that indexes `directory` with a metadata file of the given text."""
    return lambda text, **options: collection.index(
        directory, metadata=write_metadata(text), **options
    )


def get_paths_by_key(collection):
    return {image.key: image.path for image in collection.images() if image.key}


def test_uploads_with_keys_are_idempotent(collection, monkeypatch):
    def upload_images(**metadata):
        return [
            collection.add(make_png(seed), key=f"sku {seed}", metadata=metadata).id
            for seed in range(3)
        ]

    image_ids, revision = upload_images(price=1), collection.status().revision
    with monkeypatch.context() as patch:
        patch.setattr(ImageProcessor, "process_file", None)
        assert upload_images(price=1) == image_ids
        assert collection.status().revision == revision
        collection.edit(key="sku 0", label="edited")
        assert upload_images(price=1) == image_ids
        assert collection.status().revision == revision + 1
        assert upload_images(price=2) == image_ids
    attributes = [(image.label, image.metadata, image.edited) for image in collection.images()]
    assert attributes == [("edited", {"price": "2"}, ("label",)), *[(None, {"price": "2"}, ())] * 2]
    assert collection.values("price") == {"2": 3}

    assert collection.add(make_png(9), key="sku 0").id == image_ids[0]
    assert [hit.id for hit in collection.search(make_png(9), max_distance=0)] == image_ids[:1]
    assert collection.search(make_png(0), max_distance=0) == []
    with collection.media.open_original(image_ids[0]).file as file:
        assert file.read() == make_png(9)
    collection.remove(key="sku 0")
    with pytest.raises(serupa.NotFoundError):
        collection.get(key="sku 0")


def test_keys_come_from_metadata_and_follow_moved_files(collection, directory, index_metadata):
    index_metadata(METADATA_CSV, **COLUMN_OPTIONS)
    expected = {"A/1": "a/one.png", "A/1~2": "a/two.png", "B": "a/three.png"}
    assert get_paths_by_key(collection) == expected
    expected = {"SKU": "A/1", "price": "11.90", "sizes": ["S", "M"]}
    assert collection.get(key="A/1").metadata == expected
    index_metadata(METADATA_CSV.replace("A/1", "x").replace(",B,", ",A/1,").replace(",x,", ",B,"))
    expected = {"B": "a/one.png", "B~2": "a/two.png", "A/1": "a/three.png"}
    assert get_paths_by_key(collection) == expected

    (directory / "a/one.png").rename(directory / "b/moved.png")
    collection.index(write_files(directory, {"a/one.png": 7}))
    assert collection.get(key="B").path == "b/moved.png"
    with pytest.raises(serupa.ConflictError, match=r"b/moved\.png"):
        collection.add(make_png(8), key="B")


def test_a_replacement_file_inherits_the_key_and_edits(collection, directory, index_metadata):
    index_metadata("path,sku\none,K\n", key_column="sku")
    collection.edit(key="K", label="edited")
    (directory / "a/one.png").unlink()
    collection.index(write_files(directory, {"a/one.jpg": 8}))
    assert get_paths_by_key(collection) == {"K": "a/one.jpg"}
    assert collection.get(key="K").label == "edited"
    (directory / "a/one.jpg").unlink()
    index_metadata("path,sku\ntwo,K\n", prune=True)
    assert get_paths_by_key(collection) == {"K": "a/two.png"}
    assert collection.get(key="K").label == "edited"


@pytest.mark.parametrize(
    ("rows", "expected_error"),
    [
        ("one.png,K\ntwo.png,K\n", "Line 3 .* line 2 both have the key 'K'"),
        ("a,K\n", "to a (folder|directory)"),
        ("one.png,uploaded\n", "upload 1 has it"),
    ],
)
def test_a_key_must_identify_one_image(collection, index_metadata, rows, expected_error):
    collection.add(make_png(9), key="uploaded")
    with pytest.raises(serupa.SerupaError, match=expected_error):
        index_metadata("path,key\n" + rows, key_column="key")
    assert get_paths_by_key(collection) == {"uploaded": "upload"}


def test_an_edit_persists_until_it_is_reverted(collection, directory, index_metadata, tmp_path):
    index_metadata(METADATA_CSV, **COLUMN_OPTIONS)
    image_id = collection.edit(key="A/1", label="edited", metadata={"PRICE": 9, "sizes": None}).id
    collection.edit(image_id, metadata={"note": "torn"})

    def assert_edit_applies():
        image = collection.get(image_id)
        assert image.label == "edited"
        assert image.metadata == {"SKU": "A/1", "price": "9", "note": "torn"}
        assert list(collection.images(label="edited", where="price=9")) == [image]

    assert index_metadata(METADATA_CSV).changed == 0
    index_metadata(METADATA_CSV.replace("11.90", "12.50"))
    assert_edit_applies()
    (directory / "a/one.png").rename(directory / "b/one.png")
    collection.index(directory)
    assert_edit_applies()
    collection.index(write_files(directory, {"b/one.png": 8}), encoder="ltp", reembed=True)
    assert_edit_applies()
    (directory / "b/one.png").rename(tmp_path / "backup.png")
    assert collection.index(directory).removed == 1
    (tmp_path / "backup.png").rename(directory / "b/one.png")
    collection.index(directory)
    assert_edit_applies()
    collection.remove(image_id)
    collection.undelete(image_id)
    assert_edit_applies()

    image = collection.revert(image_id, fields=["Price", "label"])
    assert (image.label, image.metadata["price"], image.edited) == ("b", "12.50", ("sizes", "note"))
    image = collection.revert(key="A/1")
    assert image.metadata == {"SKU": "A/1", "price": "12.50", "sizes": ["S", "M"]}
    assert collection.values("note") == {}


def test_deleting_by_a_filter_requires_the_match_count(collection, directory, index_metadata):
    index_metadata(METADATA_CSV, **COLUMN_OPTIONS)
    collection.add(make_png(9), metadata={"price": 20, "secret": "deleted with its image"})
    with pytest.raises(serupa.InvalidValueError, match="to delete by"):
        collection.remove_matching(folder="", confirm=5)
    for confirm in (None, 2):
        with pytest.raises(serupa.ConflictError, match="matches 3") as error:
            collection.remove_matching(where="price>10", confirm=confirm)
        assert "--confirm" in format_message(error.value, Interface.CLI)
    assert collection.remove_matching(where="price>10", confirm=3) == 3
    assert [image.path for image in collection.images()] == ["a/three.png", "b/four.png"]
    value_counts = [(field.name, field.values) for field in collection.fields()]
    assert value_counts == [("price", 1), ("SKU", 1)]
    assert len(list(directory.glob("*/*"))) == 4
