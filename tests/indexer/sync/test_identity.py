"""A record is identified by its key, then by its path, and only then by its content."""

import os
import shutil
import time

import pytest
from PIL import Image, PngImagePlugin

import serupa
from harness.images import make_png, write_files
from tests.support.collections import FILES, get_counts, get_images_by_path

KEYED_CSV = "path,sku,price\n" + "".join(
    f"{path},K{index},{index}\n" for index, path in enumerate(FILES)
)

with_and_without_keys = pytest.mark.parametrize("key_column", ["sku", None])


def get_by_sku(collection, sku):
    [record] = collection.images(where={"sku": sku})
    return record


def summarize(record):
    return record.id, record.key, record.metadata


@pytest.fixture
def edited(collection, index_metadata):
    """The record of `a/0.png`, with a key, fields and an edit."""
    index_metadata(KEYED_CSV, key_column="sku")
    return collection.edit(key="K0", metadata={"note": "torn"})


# Shared URLs and shared images


@with_and_without_keys
def test_variants_with_one_url_keep_their_own_records(collection, index_feed, key_column):
    index_feed("@0,L,Shirt,10", "@0,M,Shirt,10", key_column=key_column)
    large = collection.edit(get_by_sku(collection, "L").id, metadata={"note": "for L"})
    medium = get_by_sku(collection, "M")
    index_feed("@0,M,Shirt,11")
    assert (get_by_sku(collection, "M").id, get_by_sku(collection, "M").edited) == (medium.id, ())

    collection.edit(medium.id, metadata={"note": "for M"})
    index_feed("@0,XS,Shirt,11", "@0,M,Shirt,11")
    assert get_by_sku(collection, "XS").id > medium.id
    assert get_by_sku(collection, "XS").edited == ()
    index_feed("@0,M,Shirt,11", "@0,L,Shirt,10", "@0,S,Shirt,11")
    assert summarize(get_by_sku(collection, "L")) == summarize(large)
    assert get_by_sku(collection, "M").metadata["note"] == "for M"
    assert collection.values("note") == {"for L": 1, "for M": 1}


@with_and_without_keys
@pytest.mark.parametrize("is_same_run", [True, False])
def test_a_new_row_with_the_image_of_a_departed_one_is_a_new_record(
    collection, index_feed, key_column, is_same_run
):
    index_feed("@0,SOCKS,Socks,3", "@0,HAT,Hat,9", key_column=key_column)
    socks = collection.edit(get_by_sku(collection, "SOCKS").id, label="wool", metadata={"price": 2})
    if not is_same_run:
        index_feed("@0,HAT,Hat,9")
    index_feed("@0,SOFA,Sofa,900", "@0,HAT,Hat,9")
    sofa = get_by_sku(collection, "SOFA")
    assert (sofa.id > socks.id, sofa.label, sofa.metadata["price"]) == (True, None, "900")


@with_and_without_keys
@pytest.mark.parametrize("is_row_stored", [True, False])
def test_a_new_file_with_the_image_of_a_departed_one_is_a_new_record(
    collection, indexed_directory, index_metadata, key_column, is_row_stored
):
    text = "path,sku,price\na/0.png,SOCKS,3\nb/sofa.png,SOFA,900\n"
    index_metadata(text, key_column=key_column)
    collection.edit(1, label="wool", metadata={"price": 2})
    (indexed_directory / "a/0.png").unlink()
    write_files(indexed_directory, {"b/sofa.png": 0})
    report = collection.index(indexed_directory) if is_row_stored else index_metadata(text)
    assert get_counts(report) == {"added": 1, "removed": 1}
    sofa = get_by_sku(collection, "SOFA")
    assert (sofa.id, sofa.label, sofa.metadata["price"]) == (10, "b", "900")


def test_a_file_that_loses_its_placeholder_to_a_new_file_keeps_its_record(
    collection, indexed_directory
):
    collection.edit(1, metadata={"note": "socks"})
    report = collection.index(write_files(indexed_directory, {"a/0.png": 80, "a/sofa.png": 0}))
    assert get_counts(report) == {"added": 1, "changed": 1}
    assert collection.get(1).path == "a/0.png"


def test_renumbered_files_keep_their_records(collection, indexed_directory):
    for number in (2, 1, 0):
        (indexed_directory / f"a/{number}.png").rename(indexed_directory / f"a/{number + 1}.png")
    collection.index(write_files(indexed_directory, {"a/0.png": 80}))
    paths = [collection.get(image_id).path for image_id in (1, 2, 3, 10)]
    assert paths == ["a/1.png", "a/2.png", "a/3.png", "a/0.png"]


def test_a_removed_source_gives_nothing_to_an_identical_file(
    collection, indexed_directory, tmp_path
):
    shop = write_files(tmp_path / "shop", {"a/0.png": 0})
    collection.edit(1, metadata={"note": "draft"})
    collection.edit(2, metadata={"note": "draft"})
    collection.index(shop, name="shop")
    collection.remove_source("images")
    collection.index(write_files(shop, {"a/1.png": 1}))
    assert [(record.id, record.metadata) for record in collection.images()] == [(10, {}), (11, {})]
    collection.index(indexed_directory, name="renamed")
    assert (collection.get(1).source, collection.get(1).metadata) == ("renamed", {"note": "draft"})


def test_removing_an_original_leaves_its_equally_old_duplicate_alone(collection, indexed_directory):
    collection.index(write_files(indexed_directory, {"x.png": 80, "y.png": 80}))
    collection.edit(10, metadata={"note": "x"})
    (indexed_directory / "x.png").unlink()
    assert get_counts(collection.index(indexed_directory)) == {"removed": 1}
    assert collection.get(11).metadata == {}


# Rows


@with_and_without_keys
@pytest.mark.parametrize("path", ["01.png", "a/01.png"])
@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_row_does_not_pass_to_an_unrelated_file_of_the_same_name(
    collection, indexed_directory, index_metadata, key_column, path, is_renamed
):
    text = "path,sku\n01.png,K\nb/0.png,L\n"
    write_files(indexed_directory, {path: 80})
    index_metadata(text, key_column=key_column)
    record = collection.edit(get_by_sku(collection, "K").id, metadata={"note": "torn"})
    collection.index(write_files(indexed_directory, {"loans/01.png": 81}))
    (indexed_directory / path).rename(indexed_directory / ("new.png" if is_renamed else ".trash"))
    for _ in range(2):
        index_metadata(text)
        assert summarize(get_images_by_path(collection)["loans/01.png"]) == (11, None, {})
    if is_renamed:
        assert summarize(get_images_by_path(collection)["new.png"]) == summarize(record)


@pytest.mark.parametrize("gives_metadata", [False, True])
def test_copying_and_then_deleting_is_a_move(
    collection, indexed_directory, index_metadata, edited, gives_metadata
):
    def index():
        return index_metadata(KEYED_CSV) if gives_metadata else collection.index(indexed_directory)

    shutil.copyfile(indexed_directory / "a/0.png", indexed_directory / "c/copy.png")
    assert get_counts(index()) == {"added": 1}
    (indexed_directory / "a/0.png").unlink()
    assert get_counts(index()) == {"moved": 1}
    assert get_counts(index()) == {}
    record = get_images_by_path(collection)["c/copy.png"]
    assert (summarize(record), record.label) == (summarize(edited), "c")
    assert collection.get_info().images == 9


def test_a_row_follows_its_renamed_file(
    collection, indexed_directory, index_metadata, edited, tmp_path, write_metadata
):
    """A watcher gives the metadata file again after a restart, or while a source is away."""
    loans = write_files(tmp_path / "loans", {"x.png": 80})
    collection.index(loans, name="loans")
    loans.rename(tmp_path / "unmounted")
    (indexed_directory / "a/0.png").rename(indexed_directory / "a/renamed.png")
    for _ in range(2):
        collection.index(metadata=write_metadata(KEYED_CSV))
        assert summarize(get_images_by_path(collection)["a/renamed.png"]) == summarize(edited)
    index_metadata(KEYED_CSV.replace("K0,0", "K0,99"))
    assert collection.get(edited.id).metadata["price"] == "99"


# Keys


@pytest.mark.parametrize(
    "order", ["metadata, prune", "metadata, both", "plain, metadata", "prune, metadata"]
)
def test_replacing_every_file_keeps_keys_ids_and_edits(
    collection, indexed_directory, write_metadata, edited, order
):
    expected = list(map(summarize, collection.images()))
    for path, seed in list(FILES.items())[:8]:
        (indexed_directory / path).unlink()
        write_files(indexed_directory, {path.replace(".png", ".new.png"): 100 + seed})
    metadata = {"metadata": write_metadata(KEYED_CSV.replace(".png", ".new.png", 8))}
    options = {"plain": {}, "metadata": metadata, "prune": {"prune": True}}
    options["both"] = metadata | {"prune": True}
    first_options, second_options = map(options.get, order.split(", "))
    assert bool(collection.index(indexed_directory, **first_options).withheld) != (
        "prune" in first_options
    )
    assert collection.index(indexed_directory, **second_options).withheld is None
    assert list(map(summarize, collection.images())) == expected
    assert collection.search(make_png(100))[0].key == "K0"


def test_a_key_keeps_its_latest_edit_through_any_photograph(collection, index_feed):
    index_feed("@0,K,Shirt,10", key_column="sku")
    image_id = collection.edit(key="K", metadata={"note": "old"}).id
    index_feed("@1,K,Shirt,10")
    collection.edit(key="K", metadata={"note": "new"})
    index_feed("@0,K,Shirt,10")
    assert collection.get(key="K").metadata["note"] == "new"

    index_feed("@2;@0,K,Shirt,10")
    first, second = collection.get(key="K"), collection.get(key="K~2")
    assert (first.id, first.edited, first.path[-2:]) == (image_id, ("note",), "/2")
    assert (second.edited, second.path[-2:]) == ((), "/0")


def test_exchanged_keys_take_their_ids_and_edits_along(collection, index_metadata, edited):
    index_metadata(KEYED_CSV.replace("a/0", "x").replace("a/1", "a/0").replace("x.", "a/1."))
    assert summarize(get_images_by_path(collection)["a/1.png"]) == summarize(edited)
    assert collection.search(make_png(1), max_distance=0)[0].id == edited.id


def test_another_key_is_another_record_but_another_key_column_is_not(
    collection, index_metadata, edited
):
    index_metadata(KEYED_CSV, key_column="price")
    assert (collection.get(key="0").id, collection.get(key="0").edited) == (edited.id, ("note",))
    index_metadata(KEYED_CSV.replace("K0,0", "K0,77"))
    assert (collection.get(key="77").id, collection.get(key="77").edited) == (10, ())


def test_an_edit_outlasts_any_absence_of_its_file(collection, indexed_directory, monkeypatch):
    record = collection.edit(1, label="edited")
    (indexed_directory / "a/0.png").unlink()
    collection.index(indexed_directory)
    future_time = time.time() + 400 * 86_400
    monkeypatch.setattr(time, "time", lambda: future_time)
    collection.index(indexed_directory)
    collection.index(write_files(indexed_directory, FILES))
    assert collection.get(1) == record


def test_a_key_that_an_upload_has_taken_is_never_dropped(collection, indexed_directory, edited):
    collection.remove(key="K0")
    (indexed_directory / "a/1.png").unlink()
    collection.index(indexed_directory)
    for key in ("K0", "K1"):
        collection.add(make_png(80), key=key)
    with pytest.raises(serupa.ConflictError, match=r"image 10 \(upload\) has its key 'K0'"):
        collection.undelete(edited.id)
    report = collection.index(write_files(indexed_directory, {"a/1.png": 1}))
    assert "a/1.png was not indexed, because upload 11 has its key 'K1'" in report.withheld
    for key in ("K0", "K1"):
        collection.remove(key=key)
    assert collection.undelete(edited.id) == edited
    collection.index(indexed_directory)
    assert collection.get(key="K1").id == 2


# Deletions


@with_and_without_keys
def test_deleting_one_variant_keeps_out_no_other_product(collection, index_feed, key_column):
    index_feed("@0,L,Shirt,10", "@0,M,Shirt,10", key_column=key_column)
    deleted_id = get_by_sku(collection, "L").id
    collection.remove(deleted_id)
    report = index_feed("@0,SOFA,Sofa,900", "@0,L,Shirt,10", "@0,M,Shirt,10")
    assert (report.added, report.excluded) == (1, 1)
    assert {"SOFA", "M"} == {sku for sku in collection.values("sku") if "fixed" not in sku}
    assert list(collection.status().excluded.values()) == [deleted_id]


def test_a_deleted_photograph_stays_out_when_its_key_is_renumbered(collection, index_feed):
    index_feed("@0;@1,K,Shirt,10", key_column="sku")
    collection.remove(key="K~2")
    index_feed("@2;@0;@1,K,Shirt,10")
    assert [record.path[-2:] for record in collection.images(where="sku:K")] == ["/2", "/0"]


@pytest.mark.parametrize("is_same_run", [True, False])
def test_the_duplicate_of_a_deleted_image_can_be_moved_by_copying(
    collection, indexed_directory, is_same_run
):
    collection.index(write_files(indexed_directory, {"b/kept.png": 0}))
    collection.edit(10, metadata={"note": "kept"})
    collection.remove(1)
    write_files(indexed_directory, {"c/moved.png": 0})
    if not is_same_run:
        assert collection.index(indexed_directory).excluded == 2
        assert collection.status().excluded == {"a/0.png": 1, "c/moved.png": 1}
    (indexed_directory / "b/kept.png").unlink()
    assert get_counts(collection.index(indexed_directory)) == {"moved": 1}
    assert (collection.get(10).path, collection.get(10).edited) == ("c/moved.png", ("note",))
    assert collection.status().excluded == {"a/0.png": 1}


def test_a_deleted_file_stays_out_after_it_is_rated_and_moved(
    collection, indexed_directory, tmp_path
):
    collection.remove(1)
    rating = PngImagePlugin.PngInfo()
    rating.add_text("Rating", "5")
    with Image.open(path := indexed_directory / "a/0.png") as image:
        image.copy().save(path, pnginfo=rating)
    for new_path in (path, tmp_path / "away.png", indexed_directory / "c/back.png"):
        path = path.rename(new_path)
        assert get_counts(collection.index(indexed_directory)) == {}
    assert collection.undelete(1).path == "c/back.png"


@pytest.mark.parametrize("deleted_name", ["x", "y"])
def test_renaming_the_parent_of_a_deleted_and_a_kept_duplicate_swaps_nothing(
    collection, indexed_directory, deleted_name
):
    write_files(indexed_directory, {"p/x/000.png": 80, "p/y/000.png": 80})
    for path in indexed_directory.glob("p/*/*"):
        os.utime(path, (1, 1))
    collection.index(indexed_directory)
    images = get_images_by_path(collection)
    collection.remove(images.pop(f"p/{deleted_name}/000.png").id)
    [kept] = (record for path, record in images.items() if path.startswith("p/"))
    (indexed_directory / "p").rename(indexed_directory / "q")
    assert get_counts(collection.index(indexed_directory)) == {"moved": 1}
    assert collection.get(kept.id).path == kept.path.replace("p/", "q/")
    assert list(collection.status().excluded) == [f"q/{deleted_name}/000.png"]


def test_a_url_prefix_is_a_directory_but_not_for_anonymous_readers(collection, index_feed):
    index_feed()
    for directory, expected_count in (("/shop", 4), ("/shop/", 4), ("", 4), ("/sho", 0)):
        assert len(list(collection.images(folder=index_feed.url + directory))) == expected_count
    assert list(collection.restrict_fields(frozenset()).images(folder=index_feed.url)) == []


@pytest.mark.parametrize(
    ("header", "old_rows", "new_rows"),
    [
        ("availability,sku", ["in stock,M", "sold out,L"], ["sold out,M", "in stock,L"]),
        ("availability,sku", ["in stock,M", "sold out,L"], ["in stock,M", "in stock,L"]),
        ("stock,sku", ["3,38", "4,40"], ["2,38", "3,40"]),
    ],
)
def test_keyless_variants_survive_a_change_of_stock(
    collection, index_feed, header, old_rows, new_rows
):
    def index_variants(rows):
        index_feed(*(f"@0,{row},Shirt" for row in rows), header=f"url,{header},name")
        return {record.metadata["sku"]: record.id for record in collection.images()}

    expected = index_variants(old_rows)
    assert index_variants(new_rows) == expected


@pytest.mark.parametrize(
    ("old_row", "new_row"),
    [("@0,SOCKS,Socks,3", "@0,SOFA,Sofa,900"), ("@0?a,1001,,3", "@0?b,2002,,900")],
)
def test_a_keyless_row_with_other_values_is_a_new_record(collection, index_feed, old_row, new_row):
    index_feed(old_row)
    old_id = collection.edit(get_by_sku(collection, old_row.split(",")[1]).id, label="old").id
    index_feed(new_row)
    assert get_by_sku(collection, new_row.split(",")[1]).id > old_id


def test_a_further_photograph_keeps_its_record_when_it_is_renumbered(collection, index_metadata):
    index_metadata("path,sku\na/0.png; a/1.png; a/2.png; b/0.png,K\n", key_column="sku")
    collection.edit(key="K~4", metadata={"view": "back"})
    collection.remove(key="K~2")
    index_metadata("path,sku\na/0.png; b/0.png; c/0.png,K\n")
    records = [collection.get(key=key) for key in ("K~2", "K~3")]
    assert [(record.id, record.edited) for record in records] == [(4, ("view",)), (7, ())]
    assert (collection.get(3).key, collection.status().excluded) == (None, {"a/1.png": 2})


def test_a_deleted_key_does_not_destroy_the_record_whose_file_it_gets(collection, index_metadata):
    index_metadata("path,sku\na/0.png,K\n", key_column="sku")
    record = collection.edit(2, label="edited")
    collection.remove(key="K")
    assert get_counts(index_metadata("path,sku\na/1.png,K\n")) == {"removed": 1}
    assert collection.status().excluded == {"a/0.png": 1, "a/1.png": 1}
    assert collection.undelete(1).edited == ()
    index_metadata("path,sku\na/0.png,K\n")
    assert collection.get(2) == record


def test_a_row_admits_a_file_that_a_deletion_kept_out(
    collection, indexed_directory, index_metadata, edited
):
    collection.remove(edited.id)
    (indexed_directory / "a/0.png").unlink()
    assert collection.index(write_files(indexed_directory, {"lamp.png": 0})).excluded == 1
    assert index_metadata("path,sku,price\nlamp.png,LAMP,5\n").added == 1
    assert collection.get(key="LAMP").edited == ()


def test_an_absent_deleted_image_does_not_claim_the_copy_of_a_live_one(
    collection, indexed_directory
):
    collection.index(write_files(indexed_directory, {"b/kept.png": 0}))
    collection.remove(1)
    (indexed_directory / "a/0.png").unlink()
    collection.index(indexed_directory)
    collection.index(write_files(indexed_directory, {"c/moved.png": 0}))
    (indexed_directory / "b/kept.png").unlink()
    collection.index(indexed_directory)
    assert collection.get(10).path == "c/moved.png"


def test_a_deletion_follows_its_file_to_another_source(collection, indexed_directory, tmp_path):
    loans = write_files(tmp_path / "loans", {"x.png": 80})
    collection.index(loans, name="loans")
    collection.remove(1)
    shutil.move(indexed_directory / "a/0.png", loans)
    for directory in (loans, indexed_directory):
        collection.index(directory)
    report = collection.index(write_files(loans, {"0.png": make_png(0) + b"rating"}))
    assert (report.added, report.excluded) == (0, 1)


def test_an_interrupted_run_resumes_without_the_metadata_file(
    collection, indexed_directory, index_metadata, edited
):
    def interrupt_embedding(stage, done, total):
        if stage == "Embedding":
            raise KeyboardInterrupt

    write_files(indexed_directory, {"new.png": 80})
    text = KEYED_CSV.replace("a/0.png", "new.png").replace("K1,", "OTHER,")
    with pytest.raises(KeyboardInterrupt):
        index_metadata(text, progress=interrupt_embedding)
    collection.index(indexed_directory)
    images = get_images_by_path(collection)
    assert summarize(images["new.png"]) == summarize(edited)
    assert (images["a/0.png"].key, images["a/1.png"].key) == (None, "OTHER")


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_renamed_further_photograph_keeps_its_record(
    collection, indexed_directory, index_metadata, is_deleted
):
    index_metadata("path,sku\na/0.png; a/1.png; a/2.png,K\n", key_column="sku")
    if is_deleted:
        collection.remove(key="K~2")
    (indexed_directory / "a/2.png").replace(indexed_directory / "a/1.png")
    index_metadata("path,sku\na/0.png; a/1.png,K\n")
    assert collection.get(key="K~2").id == 3


def test_a_deleted_photograph_at_the_front_of_its_row_displaces_no_record(
    collection, index_metadata
):
    index_metadata(text := "path,sku\na/0.png; a/1.png,K\n", key_column="sku")
    record = collection.edit(key="K", label="edited")
    collection.remove(key="K~2")
    index_metadata("path,sku\na/1.png; a/0.png,K\n")
    assert (collection.get(record.id).key, collection.get_info().images) == ("K~2", 8)
    index_metadata(text)
    assert collection.get(key="K") == record


def test_a_stored_row_does_not_return_to_the_path_that_its_image_left(
    collection, indexed_directory, edited
):
    (indexed_directory / "a/0.png").rename(indexed_directory / "a/renamed.png")
    collection.index(indexed_directory)
    (indexed_directory / "a/renamed.png").unlink()
    collection.index(indexed_directory)
    collection.index(write_files(indexed_directory, {"a/0.png": 80}))
    assert summarize(get_images_by_path(collection)["a/0.png"]) == (10, None, {})


@pytest.mark.parametrize("is_same_run", [True, False])
def test_a_long_missing_duplicate_does_not_take_the_file_of_a_live_image(
    collection, indexed_directory, is_same_run
):
    collection.index(write_files(indexed_directory, {"b/live.png": 0}))
    collection.edit(10, label="live")
    (indexed_directory / "a/0.png").unlink()
    collection.index(indexed_directory)
    write_files(indexed_directory, {"d/0.png": 0})
    if not is_same_run:
        collection.index(indexed_directory)
    (indexed_directory / "b/live.png").unlink()
    collection.index(indexed_directory)
    assert get_images_by_path(collection)["d/0.png"].id == 10
