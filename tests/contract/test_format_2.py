"""A collection that Serupa 0.2.0 wrote opens whole, and answers as that release did."""

import json
import shutil

import pytest

import serupa
from harness.programs import PROJECT_ROOT
from tests.support.format_fixture import make_jpeg, observe_collection

FIXTURE_DIRECTORY = PROJECT_ROOT / "tests/fixtures/format-2"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_bytes())


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "format-2")


@pytest.fixture
def collection(directory, database_url):
    """The fixture's collection, or its copy in PostgreSQL."""
    with serupa.Collection(directory / "collection") as stored:
        if database_url is None:
            yield stored
            return
        with serupa.Collection(directory / "replica", database_url=database_url) as replica:
            stored.copy_to(replica)
            yield replica


@pytest.fixture
def relocated(collection, directory):
    """The collection after its sources are pointed at the copied directories."""
    for name in ("catalogue", "loans"):
        report = collection.index(directory / name, name=name)
        assert (report.added, report.changed, report.moved, report.removed) == (0, 0, 0, 0)
    return collection


def approximate(node):
    """Allow for rounding in every float, since processors differ."""
    if isinstance(node, list):
        return [approximate(item) for item in node]
    if isinstance(node, dict):
        return {key: approximate(value) for key, value in node.items()}
    return pytest.approx(node, rel=1e-4, abs=1e-4) if isinstance(node, float) else node


def list_paths(collection, **filters):
    return [record.path for record in collection.images(**filters)]


@pytest.mark.parametrize("has_index_files", [True, False])
def test_records_filters_and_searches_match_the_release(collection, directory, has_index_files):
    if not has_index_files:
        for path in directory.glob("collection/*.faiss"):
            path.unlink()
    observations = observe_collection(collection, directory / "queries")
    status = observations["status"]
    assert status.pop("excluded") == {"parang/3.jpg": 7}
    assert {encoder.pop("outdated") for encoder in status["encoders"]} == {False}
    assert {
        field["name"]: (field.pop("notation"), field.pop("unit")) for field in status["fields"]
    } == {
        name: ({"made": "day-first", "price": ","}.get(name, ""), "") for name in EXPECTED["values"]
    }
    assert observations == approximate(EXPECTED)


def test_filters_match_the_metadata_file_and_the_edits(collection):
    assert list_paths(collection, where=["price>=10", "price<25"]) == [
        "kawung/1.jpg",
        "parang/1.jpg",
        "parang/rusak/1.jpg",
        "upload.jpg",
    ]
    assert list_paths(collection, where="made=2024-04-03") == ["kawung/2.jpg", "kawung/3.jpg"]
    assert list_paths(collection, where="Sizes:XL") == ["parang/rusak/1.jpg"]
    assert list_paths(collection, label="ceplok") == ["kawung/1.jpg"]
    assert collection.get(key="K-002~2").path == "kawung/3.jpg"


def test_reverting_an_edit_restores_the_metadata_files_values(collection):
    record = collection.revert(key="K-001")
    assert (record.label, record.edited) == ("kawung", ())
    assert (record.metadata["price"], record.metadata["made"]) == ("11,90", "25/03/2024")


def test_reindexing_keeps_every_record(relocated, directory):
    relocated.index(directory / "catalogue", metadata=directory / "metadata.csv")
    assert observe_collection(relocated, directory / "queries")["records"] == EXPECTED["records"]


def test_a_deleted_image_is_restored_with_its_key_and_edits(relocated):
    [image_id] = relocated.status().deleted
    record = relocated.undelete(image_id)
    assert (record.path, record.key) == ("parang/3.jpg", "P-003")
    assert (record.metadata["note"], record.edited) == ("deleted", ("note",))


def test_a_missing_file_returns_with_its_id_and_edits(relocated, directory):
    shutil.move(directory / "missing/4.jpg", directory / "catalogue/kawung")
    relocated.index()
    record = relocated.get(key="K-004")
    assert (record.id, record.metadata["note"]) == (4, "missing")


def test_a_new_file_gets_its_row_from_the_stored_metadata_file(relocated, directory):
    (directory / "catalogue/parang/rusak/5.jpg").write_bytes(make_jpeg(30))
    relocated.index()
    record = relocated.get(key="R-005")
    assert (record.label, record.metadata["Sizes"]) == ("parang rusak", ["S", "XL"])
    for encoder in ("lbp", "colours"):
        assert relocated.search(make_jpeg(30), encoder=encoder)[0].id == record.id


def test_the_model_file_gives_the_stored_vectors(collection, directory, tmp_path):
    with serupa.Collection(tmp_path / "new") as new:
        new.create(encoder=directory / "colours.onnx")
        vector = new.embed(directory / "catalogue/kawung/1.jpg")
    assert vector == pytest.approx(collection.vectors(encoder="colours")[1][0], abs=1e-4)
