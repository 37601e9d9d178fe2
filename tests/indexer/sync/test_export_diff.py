"""An export that is given back as a metadata file changes only its edited cells."""

import csv

import pytest

import serupa
from harness.images import make_png, write_files
from tests.support.collections import get_counts, get_images_by_path

METADATA_CSV = """Photos,SKU,width,phone,sizes,metadata.x,=sum
a/0.png; a/1.png,K7,45 cm,+62 811,S|M,1,'=kept
b/0.png,@8,,-5,L,,"two
lines"
"""
COLUMN_OPTIONS = {"path_column": "Photos", "key_column": "SKU", "list_columns": ["sizes"]}


@pytest.fixture
def records(collection, index_metadata, index_feed, tmp_path):
    """The records of a collection with two directories, a URL manifest, an upload and edits."""
    index_metadata(METADATA_CSV, **COLUMN_OPTIONS)
    collection.index(write_files(tmp_path / "loans", {"a/0.png": 80, "=x.png": 81}), name="loans")
    index_feed(name="feed", key_column="sku")
    metadata = {"label": "own", "phone": " 12 ", "weight": 1.125, "sizes": ["a; b"], "empty": ""}
    collection.add(make_png(82), key="upload", label="-x", metadata=metadata)
    collection.edit(key="K7", label="edited", metadata={"phone": "+62 999"})
    return list(collection.images())


@pytest.fixture
def import_edited(collection, tmp_path):
    """A function that exports, sets `{(image_id, column): cell}`, and indexes with the result."""

    def import_cells(cells, omitted_columns=()):
        collection.export(path := tmp_path / "export.csv")
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = {int(row["id"]): row for row in csv.DictReader(file)}
        for (image_id, column), cell in cells.items():
            rows[image_id][column] = cell
        columns = {
            column: None for row in rows.values() for column in row if column not in omitted_columns
        }
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(columns), extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows.values())
        return collection.index(metadata=path)

    return import_cells


@pytest.mark.parametrize("file_name", ["export.csv", "export.parquet"])
def test_an_untouched_export_changes_nothing(collection, records, tmp_path, file_name, caplog):
    revision = collection.get_info().revision
    collection.export(path := tmp_path / file_name, vectors=True, neighbours=2)
    caplog.clear()
    assert get_counts(collection.index(metadata=path)) == {}
    assert collection.get_info().revision == revision
    assert "matches no image" not in caplog.text
    assert list(collection.images()) == records


def test_each_edited_cell_changes_only_its_value(
    collection, records, import_edited, caplog, indexed_directory
):
    upload_id, url_id = records[-1].id, records[-2].id
    cells = {
        (1, "phone"): "1",
        (2, "metadata.width"): "50 cm",
        (2, "sizes"): "XL; S",
        (3, "label"): "relabelled",
        (3, "New"): "'+1",
        (4, "phone"): "",
        (5, "key"): "new key",
        (6, "width"): "999",
        (url_id, "price"): "2",
        (upload_id, "weight"): "3",
    }
    assert import_edited(cells, omitted_columns=["SKU"]).described == 6
    assert "An edit hides the new phone of image 1 (a/0.png)" in caplog.text
    expected = {record.id: (record.label, record.key, dict(record.metadata)) for record in records}
    expected[2][2].update(width="50 cm", sizes=["XL", "S"])
    expected[3] = "relabelled", None, {"New": "+1"}
    del expected[4][2]["phone"]
    expected[5] = "b", "new key", {}
    expected[url_id][2]["price"], expected[upload_id][2]["weight"] = "2", "3"
    (indexed_directory / "a/2.png").rename(indexed_directory / "c/moved.png")
    collection.index()
    actual = {
        record.id: (record.label, record.key, record.metadata) for record in collection.images()
    }
    assert actual == expected
    assert collection.revert(1).metadata["phone"] == "1"


def test_an_export_of_uploads_needs_no_source(collection, import_edited):
    collection.create(encoder="lbp")
    collection.add(make_png(1), metadata={"price": 1})
    import_edited({(1, "price"): "2"})
    assert (collection.get(1).metadata, collection.get(1).edited) == ({"price": "2"}, ())


@pytest.mark.parametrize("new_path", ["0 first.png", "c/1b.png"])
def test_an_export_describes_a_rebuilt_collection(
    collection, indexed_directory, index_metadata, tmp_path, new_path
):
    index_metadata(METADATA_CSV + "c/2.png,last,1,,,,\n", **COLUMN_OPTIONS)
    collection.export(path := tmp_path / "export.csv")
    write_files(indexed_directory, {new_path: 80})
    with serupa.Collection(tmp_path / "rebuilt") as rebuilt:
        rebuilt.index(indexed_directory, encoder="lbp", metadata=path, list_columns=["sizes"])
        actual = get_images_by_path(rebuilt)
    for record in collection.images():
        other = actual[record.path]
        assert (other.key, other.label) == (record.key, record.label)
        assert other.metadata == {
            name: value.replace("'=", "=") if isinstance(value, str) else value
            for name, value in record.metadata.items()
        }
    assert actual[new_path].metadata == {}


def test_an_export_finds_its_records_after_their_files_are_renumbered(
    collection, indexed_directory, index_metadata, tmp_path
):
    index_metadata("path,name,n\na/0.png,zero,0\na/1.png,one,1\na/2.png,two,2\n")
    collection.export(path := tmp_path / "export.csv")
    for number in (2, 1, 0):
        (indexed_directory / f"a/{number}.png").rename(indexed_directory / f"a/{number + 1}.png")
    collection.index()
    assert get_counts(collection.index(metadata=path)) == {}
    path.write_bytes(path.read_bytes().replace(b",1,one", b",9,one"))
    collection.index(metadata=path)
    assert collection.get(2).metadata == {"name": "one", "n": "9"}


def test_what_a_spreadsheet_does_to_untouched_cells_changes_nothing(
    collection, index_metadata, import_edited
):
    index_metadata(
        "path,sku,price,made,sold\na/0.png,00412,11.90,2024-03-04,true\n", key_column="sku"
    )
    cells = {"key": "412", "sku": "412", "price": "11.9", "made": "3/4/2024", "sold": "TRUE"}
    cells = {(1, column): cell for column, cell in cells.items()}
    assert get_counts(import_edited(cells, omitted_columns=["uploaded"])) == {}


@pytest.mark.parametrize("dry_run", [False, True])
def test_an_impossible_change_is_refused(collection, records, tmp_path, dry_run):
    collection.export(path := tmp_path / "export.csv")
    header, first_line, *_ = lines = path.read_text("utf-8-sig").splitlines(keepends=True)
    for text, expected_message in {
        header + first_line * 2: "Lines 2 and 3 of export.csv both describe image 1",
        header + first_line.replace("K7", "upload", 1): "another image has that key",
        header + lines[-2].replace("fixed19", "new", 1): "comes from a URL manifest",
    }.items():
        path.write_text(text, "utf-8")
        with pytest.raises(serupa.SerupaError, match=expected_message):
            collection.index(metadata=path, dry_run=dry_run)
    assert list(collection.images()) == records


@pytest.mark.parametrize("title", ["", "Stock list\n\n", "sep=;\n"])
def test_an_export_is_recognized_however_it_is_saved(collection, index_metadata, tmp_path, title):
    index_metadata("path,width,price\na/0.png,45 cm,11.90\n")
    collection.export(path := tmp_path / "export.csv")
    header, rows = path.read_text("utf-8-sig").replace(",", ";").split("\n", 1)
    path.write_text(f"{title}{header.upper().replace(';', '; ')}\n{rows.replace('11.90', '11,9')}")
    assert get_counts(collection.index(metadata=path)) == {}


def test_the_row_of_a_deleted_record_changes_no_other(
    collection, indexed_directory, index_metadata, tmp_path
):
    index_metadata("path,name\na/0.png,zero\na/1.png,one\n")
    collection.export(path := tmp_path / "export.csv", where="name:zero")
    collection.remove(1)
    (indexed_directory / "a/1.png").replace(indexed_directory / "a/0.png")
    collection.index()
    assert get_counts(collection.index(metadata=path)) == {}


def test_an_untouched_export_does_not_undo_a_change_of_the_manifest(
    collection, index_feed, tmp_path
):
    index_feed("@0,K,Shirt,13", key_column="sku")
    collection.export(path := tmp_path / "export.csv")
    manifest = tmp_path / "feed.csv"
    manifest.write_text(manifest.read_text().replace("Shirt,13", "Shirt,77"))
    collection.index(metadata=path)
    assert (collection.get(key="K").metadata["price"], collection.get(key="K").edited) == ("77", ())
