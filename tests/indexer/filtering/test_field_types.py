"""A field has one stored type, and no value changes the meaning of another."""

from datetime import UTC, datetime, timedelta, timezone

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import serupa
from harness.images import make_png, write_files
from harness.programs import run_cli
from serupa.indexer.metadata.value_parser import convert_to_utc, parse_value
from tests.support.collections import FILES


@pytest.fixture
def index_values(collection, indexed_directory, write_metadata):
    """A function that gives its values to the field `a` of the first images."""

    def index_column(*values):
        rows = "".join(f'{path},"{value}"\n' for path, value in zip(FILES, values, strict=False))
        return collection.index(indexed_directory, metadata=write_metadata(f"path,a\n{rows}"))

    return index_column


def filter_values(collection, *expressions):
    return [record.metadata["a"] for record in collection.images(where=expressions)]


def test_one_date_among_prices_stays_text(collection, index_values, caplog):
    [field] = index_values("20", "20.99", "5", "2024-05-12").new_fields
    assert (field.kind, field.notation, field.texts) == ("number", ".", 1)
    assert "Image 4 (b/0.png) has a='2024-05-12'" in caplog.text
    assert collection.list_unparsed("A") == [(4, "b/0.png", "2024-05-12")]
    assert filter_values(collection, "a<=20") == ["20", "5"]
    assert filter_values(collection, "a=20") == ["20"]
    assert filter_values(collection, "a>20") == ["20.99"]
    assert filter_values(collection, "a=2024-05-12") == ["2024-05-12"]
    with pytest.raises(serupa.InvalidValueError, match="is a date, but a has numbers"):
        filter_values(collection, "a<2024-05-12")
    assert collection.remove_matching(where="a=20", confirm=1) == 1


def test_the_type_is_that_of_the_first_majority(collection, index_values):
    index_values("1", "2", "x")
    assert index_values("2024-01-01", "2024-01-02", "3").new_fields == ()
    assert (collection.fields()[0].kind, filter_values(collection, "a>0")) == ("number", ["3"])
    assert collection.set_field_type("a", "date").kind == "date"
    assert filter_values(collection, "a>2024-01-01") == ["2024-01-02"]


@pytest.mark.parametrize("value", [1.125, "1.125", "11.5"])
def test_an_upload_does_not_decide_the_notation_of_other_values(collection, index_values, value):
    index_values("Rp 100.000", "Rp 250.000")
    collection.remove(collection.add(make_png(80), metadata={"a": value}).id)
    with pytest.raises(serupa.InvalidValueError, match="thousands separator"):
        filter_values(collection, "a<1000")
    collection.set_notation(decimal_mark=",")
    assert filter_values(collection, "a=100000") == ["Rp 100.000"]


def test_a_corrected_metadata_file_decides_an_undecided_notation(collection, index_values):
    index_values("1.500", "2.500")
    index_values("1.500", "2.500", "11,90")
    assert filter_values(collection, "a>2000") == ["2.500"]


def test_ambiguous_edits_leave_a_year_filter_working(collection, index_values, caplog):
    index_values("1950", "1960", "1970", "1980")
    collection.edit(1, metadata={"a": "1.950"})
    collection.edit(4, metadata={"a": "1.980"})
    assert "Image 4 (b/0.png) has a='1.980'" in caplog.text
    assert filter_values(collection, "a<1960-06") == ["1960"]
    assert filter_values(collection, "a<1965") == ["1960"]
    assert [value.text for value in collection.list_unparsed("a")] == ["1.950", "1.980"]


def test_several_uploads_decide_an_undecided_notation(collection):
    collection.create(encoder="lbp")
    for value in ("03/04/2024", "25/03/2024", "26/03/2024"):
        collection.add(make_png(1), metadata={"a": value})
    assert filter_values(collection, "a>2024-03") == ["03/04/2024"]


def test_a_deleted_upload_leaves_no_unit(collection, index_values):
    index_values("45", "60")
    collection.remove(collection.add(make_png(80), metadata={"a": "2 m"}).id)
    collection.edit(3, metadata={"a": "30 cm"})
    assert filter_values(collection, "a<55") == ["45", "30 cm"]


def test_an_upload_during_the_first_run_does_not_decide_the_type(
    collection, tmp_path, write_metadata
):
    def upload_date(stage, done, total):
        if (stage, done) == ("Embedding", 1):
            collection.add(make_png(80), metadata={"a": "2024-05-12"})

    metadata_path = write_metadata("path,a\na,10.5\n")
    directory = write_files(tmp_path / "images", FILES)
    collection.index(directory, encoder="lbp", metadata=metadata_path, progress=upload_date)
    assert (collection.get(1).uploaded, filter_values(collection, "a<=20")) == (True, ["10.5"] * 3)


def test_a_workbooks_number_stays_a_number(collection, indexed_directory, tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["path", "a"], ["a/0.png", 1.125], ["a/1.png", "1.125"], ["late.png", 2.125]):
        workbook.active.append(row)
    workbook.save(path := tmp_path / "metadata.xlsx")
    collection.index(indexed_directory, metadata=path)
    collection.set_notation(decimal_mark=",")
    collection.edit(1, metadata={"a": "7"})
    collection.revert(1)
    collection.remove(1)
    collection.undelete(1)
    collection.index(write_files(indexed_directory, {"late.png": 80}))
    assert [record.id for record in collection.images(where="a<10")] == [1, 10]
    assert [record.id for record in collection.images(where="a=1125")] == [2]
    assert filter_values(collection, "a:1.125") == ["1.125"] * 2
    assert collection.values("a") == {"1.125": 2, "2.125": 1}


def test_a_mostly_text_field_compares_its_numbers_until_it_is_declared_text(
    collection, index_values
):
    [field] = index_values("on request", "sold", "ask", "11.90").new_fields
    assert field.kind == "text"
    assert filter_values(collection, "a=11.9") == filter_values(collection, "a<12") == ["11.90"]
    collection.set_field_type("a", "text")
    assert filter_values(collection, "a=11.9") == []
    with pytest.raises(serupa.InvalidValueError, match="is a text field"):
        filter_values(collection, "a<12")


def test_a_new_definition_reaches_the_filter_cache(collection, index_values):
    index_values("1.500", "2.500", "900")
    collection.set_notation(decimal_mark=",")
    assert [hit.id for hit in collection.search(like=9, where="a<1000")] == [3]
    collection.set_notation(decimal_mark=".")
    assert {hit.id for hit in collection.search(like=9, where="a<1000")} == {1, 2, 3}


def test_years_and_dates_form_one_date_field(collection, index_values):
    index_values("1950", "c. 1960", "1970", "1950-03-02")
    assert filter_values(collection, "a=1950") == ["1950", "1950-03-02"]


def test_a_zone_compares_instants_and_no_zone_local_times(collection, index_values):
    jakarta, london = "2024-03-01T02:00+07:00", "2024-02-29T20:00Z"
    index_values(jakarta, london, "2024-03-25 10:00+07:00")
    assert filter_values(collection, "a<2024-02-29T20:00Z") == [jakarta]
    assert filter_values(collection, "a=2024-02-29T14:00-05:00") == [jakarta]
    assert len(filter_values(collection, "a<2024-03-25T05:00Z")) == 3
    assert filter_values(collection, "a=2024-03-01") == [jakarta]


@given(st.datetimes(datetime(1000, 1, 2), datetime(9999, 12, 30)), st.integers(-48, 56))
def test_utc_conversion_matches_the_standard_library(local_time, quarter_hours):
    zone = timezone(timedelta(minutes=15 * quarter_hours))
    local_time = local_time.replace(microsecond=0, tzinfo=zone)
    parsed = parse_value(local_time.isoformat())
    expected = parse_value(local_time.astimezone(UTC).isoformat()).primary_value
    assert convert_to_utc(parsed.primary_value, parsed.utc_offset_seconds) == expected


@pytest.mark.parametrize(
    ("text", "expected_value", "expected_unit"),
    [
        ("AED 15", 15, "aed"),
        ("19.90 BRL", 19.9, "brl"),
        ("R$ 19,90", 19.9, "brl"),
        ("KWD15", 15, "kwd"),
        ("15 EUR", 15, "€"),
        ("￥１，２３４．５", 1234.5, "¥"),  # noqa: RUF001
        ("١٢", 12, ""),
        ("Top 10", None, ""),
        ("PEN001", None, ""),
        ("ABC 15", None, ""),
    ],
)
def test_currencies_and_other_digits_are_parsed(text, expected_value, expected_unit):
    assert parse_value(text)[1:3] == (expected_unit, expected_value)


def test_a_field_without_values_is_not_listed_or_exported(collection, index_values, tmp_path):
    upload = collection.add(make_png(80), metadata={"a": "text", "b": 1})
    collection.remove(upload.id)
    assert (collection.fields(), collection.get_info().fields) == ([], [])
    assert list(collection.images(where="b>0")) == []
    assert index_values("1").new_fields[0].kind == "number"
    collection.export(path := tmp_path / "export.csv")
    assert path.read_text("utf-8-sig").splitlines()[0].endswith(",source,a")


@pytest.mark.parametrize("name", ["ärmel", "ÄRMEL", "a\u0308rmel", "ärmel [1]*", "ΣΟΦΟΣ"])
def test_names_match_in_any_letter_case(collection, name):
    collection.create(encoder="lbp")
    for path in ("Ärmel [1]*.σοφος", "A\u0308rmel [1]*.Σοφος", "Armel [1]*"):
        collection.add(make_png(1), name=path)
    assert [record.id for record in collection.list_page(name=name)] == [1, 2]


@pytest.mark.slow
def test_the_commands_print_and_set_a_type(tmp_path, write_metadata):
    write_files(tmp_path / "images", FILES)
    metadata_path = write_metadata('path,price\na/0.png,"€ 11,90"\na/1.png,5\na/2.png,ask\n')
    result = run_cli(
        "index", "images", "--encoder", "lbp", "--metadata", metadata_path, cwd=tmp_path
    )
    assert "New fields: price: number (decimal comma, €)." in result.stdout
    assert run_cli("fields", "price", "--unparsed", cwd=tmp_path).stdout == "3  a/2.png  ask\n"
    run_cli("fields", "price", "--set-type", "text", cwd=tmp_path)
    assert run_cli("fields", cwd=tmp_path).stdout == "price  text  3 values\n"
