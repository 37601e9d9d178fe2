"""Several sources in one collection."""

import shutil

import numpy as np
import pytest

from harness.images import make_png, write_files
from serupa.errors import InvalidValueError, SerupaError
from serupa.indexer.sync import candidates
from tests.support.collections import FILES, clear_directory, get_counts, index_images

DRIVE_FILES = {"a/0.png": 100, "a/1.png": 101, "d/0.png": 102, "d/1.png": 103}


@pytest.fixture
def drive(collection, indexed_directory, tmp_path):
    """The directory of a second source, named `drive`. The first source is named `images`."""
    directory = write_files(tmp_path / "drive", DRIVE_FILES)
    assert get_counts(collection.index([indexed_directory, directory])) == {"added": 4}
    return directory


def get_images_by_source_and_path(collection):
    return {(image.source, image.path): image for image in collection.images()}


def get_locations_by_id(collection):
    return {image.id: (image.source, image.path) for image in collection.images()}


def test_paths_labels_and_originals_are_relative_to_each_source(
    collection, indexed_directory, drive
):
    images = get_images_by_source_and_path(collection)
    seeds = {("images", path): seed for path, seed in FILES.items()}
    seeds |= {("drive", path): seed for path, seed in DRIVE_FILES.items()}
    assert images.keys() == seeds.keys()
    assert [images["images", path].id for path in FILES] == list(range(1, 10))
    assert images["drive", "d/0.png"].label == "d"
    assert len(list(collection.images(folder="a"))) == 5
    for location, image in images.items():
        with collection.media.open_original(image.id).file as file:
            assert file.read() == make_png(seeds[location])
    sources = [(source.name, source.location, source.images) for source in collection.sources()]
    assert sources == [("images", str(indexed_directory), 9), ("drive", str(drive), 4)]
    collection.add_encoder("ltp")
    assert len(collection.vectors(encoder="ltp")[0]) == 13


def test_an_unrequested_source_is_not_synchronized(collection, indexed_directory, drive):
    (indexed_directory / "a/0.png").unlink()
    assert get_counts(collection.index(write_files(drive, {"new.png": 200}))) == {"added": 1}
    assert get_counts(collection.index()) == {"removed": 1}


def test_a_new_source_requires_a_name_or_a_stored_source_in_the_run(
    collection, indexed_directory, drive, tmp_path
):
    third = write_files(tmp_path / "other/drive", {"x.png": 300})
    with pytest.raises(SerupaError, match=r"has none of .* as a new source with `name=`"):
        collection.index(third)
    with pytest.raises(SerupaError, match="has none of the 4"):
        collection.index(third, name="drive")
    with pytest.raises(InvalidValueError, match="already named drive"):
        collection.index(drive, name="other")
    with pytest.raises(SerupaError, match="is inside"):
        collection.index([indexed_directory, indexed_directory / "a"])
    assert get_counts(collection.index([drive, third])) == {"added": 1}
    fourth = write_files(tmp_path / "fourth", {"y.png": 301})
    assert get_counts(collection.index(fourth, name="loans")) == {"added": 1}
    names = {source.name for source in collection.sources()}
    assert names == {"images", "drive", "drive-2", "loans"}


def test_an_unrelated_directory_does_not_relocate_an_empty_source(collection, tmp_path):
    (tmp_path / "inbox").mkdir()
    index_images(collection, [tmp_path / "inbox", write_files(tmp_path / "scans", FILES)])
    with pytest.raises(SerupaError, match="has none of the 9"):
        collection.index(write_files(tmp_path / "unrelated", DRIVE_FILES))


@pytest.mark.parametrize("with_other_source", [False, True])
def test_a_relocated_source_keeps_its_name_and_ids(
    collection, indexed_directory, drive, tmp_path, with_other_source
):
    expected = get_images_by_source_and_path(collection)
    new_location = drive.rename(tmp_path / "remounted")
    locations = [indexed_directory, new_location] if with_other_source else [new_location]
    assert get_counts(collection.index(locations)) == {}
    assert get_images_by_source_and_path(collection) == expected
    assert collection.sources()[1].location == str(new_location)


@pytest.mark.parametrize("runs", ["both", "old new", "new old"])
def test_a_file_moved_to_another_source_keeps_its_id(collection, indexed_directory, drive, runs):
    image_id = get_images_by_source_and_path(collection)["images", "b/1.png"].id
    collection.edit(image_id, metadata={"note": "edited"})
    shutil.move(indexed_directory / "b/1.png", drive / "d/moved.png")
    locations = {"both": [indexed_directory, drive], "old": indexed_directory, "new": drive}
    for run in runs.split():
        collection.index(locations[run])
    image = collection.get(image_id)
    assert (image.source, image.path, image.label) == ("drive", "d/moved.png", "d")
    assert image.metadata == {"note": "edited"}
    assert collection.get_info().images == 13


def test_a_copy_does_not_take_an_id_from_an_unmounted_source(collection, indexed_directory, drive):
    shutil.copy(indexed_directory / "b/1.png", drive / "copy.png")
    clear_directory(indexed_directory)
    assert get_counts(collection.index(drive)) == {"added": 1}
    assert collection.index(indexed_directory).withheld
    assert collection.get(5).source == "images"
    with pytest.raises(SerupaError, match="specify the sources to prune"):
        collection.index(prune=True)


def test_only_a_recent_copy_completes_a_move(collection, indexed_directory, drive, monkeypatch):
    for name in ("0.png", "1.png"):
        shutil.copy(indexed_directory / "b" / name, drive / name)
    assert get_counts(collection.index()) == {"added": 2}
    (indexed_directory / "b/0.png").unlink()
    assert get_counts(collection.index("images")) == {"moved": 1}
    monkeypatch.setattr(candidates, "_MOVE_WINDOW_SECONDS", -9)
    (indexed_directory / "b/1.png").unlink()
    assert get_counts(collection.index()) == {"removed": 1}
    images = get_images_by_source_and_path(collection)
    assert [images["drive", name].id for name in ("0.png", "1.png")] == [4, 15]


def test_the_safety_checks_apply_to_each_source_separately(collection, indexed_directory, drive):
    """`drive` holds less than half of the collection's images."""
    locations = [indexed_directory, drive]
    (indexed_directory / "a/0.png").unlink()
    write_files(drive, {path: seed + 50 for path, seed in DRIVE_FILES.items()})
    report = collection.index(locations)
    assert (report.removed, report.changed) == (1, 0)
    assert "more than half of drive" in report.withheld
    clear_directory(drive)
    assert f"{drive} is unexpectedly empty" in collection.index(locations).withheld
    drive.rmdir()
    write_files(indexed_directory, {"new.png": 400})
    report = collection.index(locations)
    assert (report.added, report.removed) == (1, 0)
    with pytest.raises(SerupaError, match=r"is not a (folder|directory)") as error:
        collection.index(drive)
    assert report.withheld == f"{error.value} Its images were kept."
    assert str(drive) in report.withheld
    write_files(drive, DRIVE_FILES)
    assert get_counts(collection.index()) == {}


def test_a_removed_source_can_be_added_again_with_its_ids(collection, indexed_directory, drive):
    expected = get_locations_by_id(collection)
    with pytest.raises(InvalidValueError, match="the sources are: images, drive"):
        collection.remove_source("driv")
    assert collection.remove_source("images") == 9
    assert {image.source for image in collection.images()} == {"drive"}
    assert get_counts(collection.index()) == {}
    assert get_counts(collection.index([drive, indexed_directory])) == {"added": 9}
    assert get_locations_by_id(collection) == expected


def test_each_source_stores_its_own_metadata(collection, indexed_directory, drive, write_metadata):
    collection.index(indexed_directory, metadata=write_metadata("path,n\na/0.png,1\nlate.png,2\n"))
    collection.index(drive, metadata=write_metadata("path,n\na/0.png,3\nlate.png,4\n"))
    write_files(indexed_directory, {"late.png": 500})
    write_files(drive, {"late.png": 501})
    collection.index([indexed_directory, drive])
    images = get_images_by_source_and_path(collection)
    assert {key: image.metadata["n"] for key, image in images.items() if image.metadata} == {
        ("images", "a/0.png"): "1",
        ("images", "late.png"): "2",
        ("drive", "a/0.png"): "3",
        ("drive", "late.png"): "4",
    }


def test_one_metadata_file_applies_to_two_sources(collection, drive, tmp_path, write_metadata):
    with pytest.raises(SerupaError, match=r"drive/a/0\.png or images/a/0\.png"):
        collection.index(metadata=write_metadata("path,n\na/0.png,1\n"))
    text = "path,n\nimages/a/0.png,1\nE:\\drive\\a\\0.png,2\nd,3\nc/2.png,4\n"
    assert collection.index(metadata=write_metadata(text)).described == 5
    images = get_images_by_source_and_path(collection)
    expected = {
        ("images", "a/0.png"): "1",
        ("drive", "a/0.png"): "2",
        ("drive", "d/1.png"): "3",
        ("images", "c/2.png"): "4",
    }
    assert {key: images[key].metadata["n"] for key in expected} == expected
    drive.rename(tmp_path / "unmounted")
    text = text.replace("E:\\drive\\a\\0.png,2", "drive:a/0.png,5")
    assert collection.index(metadata=write_metadata(text)).described == 1
    assert get_images_by_source_and_path(collection)["drive", "a/0.png"].metadata == {"n": "5"}


def test_random_moves_between_sources_keep_every_id(collection, indexed_directory, drive):
    rng, directories = np.random.default_rng(3), {"images": indexed_directory, "drive": drive}
    expected = get_locations_by_id(collection)
    for step in range(12):
        image_id, new_source = int(rng.choice(list(expected))), str(rng.choice(list(directories)))
        old_source, old_path = expected[image_id]
        expected[image_id] = new_source, f"{step}.png"
        shutil.move(directories[old_source] / old_path, directories[new_source] / f"{step}.png")
        for name in rng.permutation(list(directories)):
            collection.index(directories[name], prune=True)
        assert get_locations_by_id(collection) == expected
