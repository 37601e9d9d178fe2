"""Reading of CSV metadata files, and matching of their rows to images."""

import csv
import shutil
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.images import make_png, write_files
from serupa.errors import SerupaError
from serupa.indexer.metadata.header import ColumnMapping
from serupa.indexer.metadata.matcher import MetadataMatcher
from serupa.indexer.metadata.reader import read_metadata_file
from serupa.indexer.metadata.source_metadata import SourceMetadata
from serupa.indexer.sources.locations import parse_source_location
from serupa.indexer.sources.scan import scan_source
from serupa.messages import Interface, format_message
from tests.support.collections import get_counts, index_images

FILES = {
    "café/one.png": 1,
    "café/one.xmp": b"sidecar",
    "café/same.png": 2,
    "shop/same.png": 3,
    "shop/two.png": 4,
}
BASE_CSV = 'path,label,SKU,note\ncafé/one.png,crème,007,"€5, ""new"""\nshop/two.png,,0.10,=1+1\n'
EXPECTED_ATTRIBUTES = {
    "café/one.png": ("crème", {"SKU": "007", "note": '€5, "new"'}),
    "shop/two.png": (None, {"SKU": "0.10", "note": "=1+1"}),
}


@pytest.fixture
def image_directory(tmp_path):
    return write_files(tmp_path / "images", FILES)


@pytest.fixture
def write_csv(tmp_path):
    def write_content(content):
        path = tmp_path / "m.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture
def match_csv(image_directory, write_csv):
    """A function that returns the attributes that a CSV file's content gives to `FILES`."""

    def match_content(content, **columns):
        table = read_metadata_file(write_csv(content), None, ColumnMapping(**columns))
        config = parse_source_location(image_directory)
        metadata = SourceMetadata(config, MetadataMatcher(scan_source(config), table))
        image_paths = [path.encode() for path in FILES if path.endswith("png")]
        return get_attributes_by_path(
            metadata.build_attributes(path, metadata.get_new_row(path)) for path in image_paths
        )

    return match_content


def get_attributes_by_path(images):
    """Return the label and the fields of each image that has either."""
    return {
        image.path: (image.label, image.metadata)
        for image in images
        if image.label or image.metadata
    }


def replace_delimiter(delimiter):
    return BASE_CSV.replace(",", delimiter).replace(f"€5{delimiter}", "€5,")


@pytest.mark.parametrize(
    "content",
    [
        BASE_CSV,
        *(BASE_CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le")),
        b"\xfe\xff" + BASE_CSV.encode("utf-16-be"),
        unicodedata.normalize("NFD", BASE_CSV),
        replace_delimiter(";"),
        replace_delimiter("\t").encode("utf-16"),
        "sep=;\n" + replace_delimiter(";"),
        BASE_CSV.replace("path,label", " Path , LABEL"),
        BASE_CSV.replace("\n", "\r\n\r\n,,,\r\n"),
        BASE_CSV.replace("\n", "\r"),
        "Our stock, 2024,,\n\n" + BASE_CSV,
        '"Our stock\n' + BASE_CSV,
        '"Photo\r\nnumber",' + BASE_CSV.replace("\n", "\n,"),
        BASE_CSV.replace("/", "\\"),
        BASE_CSV.replace("shop/", "./shop/"),
        BASE_CSV.replace("shop/", "images/shop/").replace("café/", "C:\\me\\images\\café\\"),
        BASE_CSV.replace("café/one.png", "one").replace("shop/two.png", "TWO.PNG"),
        BASE_CSV.replace("one.png", "one") + BASE_CSV.splitlines()[2],
    ],
)
def test_encodings_dialects_and_path_forms_are_equivalent(match_csv, content):
    assert match_csv(content) == EXPECTED_ATTRIBUTES


def test_a_column_mapping_selects_columns_by_name(match_csv):
    content = BASE_CSV.replace("path,label,SKU", "File name,Motif,label")
    attributes = match_csv(content, paths=("file NAME",), label="Motif", lists=("note",))
    assert attributes["café/one.png"] == ("crème", {"label": "007", "note": ["€5", '"new"']})
    with pytest.raises(SerupaError, match=r"no column 'SKU'.* one of File name, Motif"):
        match_csv(content, paths=("File name",), key="SKU")


@pytest.mark.parametrize("separator", [", ", ";", " | ", "\n", " "])
def test_a_cell_can_name_several_files(match_csv, separator):
    cell = separator.join(["one.png", "shop/two.png", "missing.png"])
    attributes = match_csv(f'path,sku\n"{cell}",7\n')
    assert {path for path, (_, fields) in attributes.items() if fields} == set(EXPECTED_ATTRIBUTES)


def test_a_file_inherits_and_overrides_the_fields_of_its_directory(match_csv):
    assert match_csv("path,origin,sku\nshop/,Solo,1\ntwo,,2\n") == {
        "café/one.png": ("café", {}),
        "café/same.png": ("café", {}),
        "shop/same.png": ("shop", {"origin": "Solo", "sku": "1"}),
        "shop/two.png": ("shop", {"origin": "Solo", "sku": "2"}),
    }


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("path,a\nsame.png,1\n", "Line 2 .* could be café/same.png or shop/same.png"),
        ("path,a\ntwo,1\nshop/two.png,2\n", "Line 3 .* line 2 give different values"),
        ("path,a,A\ntwo,1,2\n", "2 columns named 'a'"),
        ("path,price\ntwo,1,50\n", "more cells on line 2"),
        ('path,a\none,1\ntwo,"open\nshop,3\n', "quotation mark on line 3"),
        ('path,a\none.png,"Mist\n,x\ntwo.png,12"\n', "quotation mark on line 2"),
        ("file,a\ntwo,1\n", "no `path` column; 'file' looks like one"),
        ("Stock\n\nImage no.;Scan;Title\n1;two.png;a, b\n", "'Scan' looks like one"),
        ("a,b\n1,2\n", "no `path` column; add one"),
        (b"PK\x03\x04\x00\x00path", "not CSV"),
        (make_png(1), "not CSV text, but image/png"),
        ("path,a\nabsent.jpg,1\n", "No row of m.csv matches"),
        ("", "no `path` column"),
    ],
)
def test_the_error_for_an_invalid_file_gives_the_cause(match_csv, content, expected_error):
    with pytest.raises(SerupaError, match=expected_error):
        match_csv(content)


@pytest.mark.parametrize(
    ("content", "columns", "option_name", "flag"),
    [
        ("file,a\ntwo,1\n", {}, "path_column", "--path-column"),
        ("a,b\n1,2\n", {}, "path_column", "--path-column"),
        (BASE_CSV, {"label": "absent"}, "label_column", "--label-column"),
        (BASE_CSV, {"key": "absent"}, "key_column", "--key-column"),
        (BASE_CSV, {"lists": ("absent",)}, "list_columns", "--list-column"),
        (BASE_CSV.encode() + b"\xe9", {}, "encoding", "--encoding"),
    ],
)
def test_errors_keep_their_option_references(match_csv, content, columns, option_name, flag):
    with pytest.raises(SerupaError) as raised:
        match_csv(content, **columns)
    assert f"`{option_name}=`" in str(raised.value)
    assert flag in format_message(raised.value, Interface.CLI)


def test_a_metadata_file_is_applied_stored_and_replaced(
    collection, image_directory, write_csv, caplog
):
    index_images(collection, image_directory, metadata=write_csv(BASE_CSV + "later.png,late,9,\n"))
    assert get_attributes_by_path(collection.images()) == EXPECTED_ATTRIBUTES
    assert caplog.messages == ["Line 4 of m.csv matches no image: 'later.png'"]
    assert list(collection.classify(make_png(3))) == ["crème"]

    (image_directory / "shop/two.png").rename(image_directory / "shop/moved.png")
    write_files(image_directory, {"later.png": 5})
    index_images(collection, image_directory)
    assert get_attributes_by_path(collection.images()) == {
        "café/one.png": EXPECTED_ATTRIBUTES["café/one.png"],
        "shop/moved.png": EXPECTED_ATTRIBUTES["shop/two.png"],
        "later.png": ("late", {"SKU": "9"}),
    }

    replacement = write_csv("path,sku\nmoved,1\n")
    report = index_images(collection, image_directory, metadata=replacement, replace_metadata=True)
    assert get_counts(report) == {"changed": 5, "described": 5}
    assert get_attributes_by_path(collection.images())["shop/moved.png"] == ("shop", {"sku": "1"})
    matching_images = collection.images(where={"SKU": "1", "sku": "007"})
    assert [image.path for image in matching_images] == ["shop/moved.png"]


def test_a_moved_file_keeps_its_own_values_and_inherits_from_its_new_directory(
    collection, image_directory, write_csv
):
    rows = "café,old,,Solo\nshop,new,,Bali\none,own,1,\ncafé/same.png,,2,\ntwo,,4,\n"
    index_images(collection, image_directory, metadata=write_csv("path,label,sku,origin\n" + rows))
    (image_directory / "shop/two.png").rename(image_directory / "shop/three.png")
    (image_directory / "café/one.png").rename(image_directory / "shop/two.png")
    (image_directory / "café/same.png").rename(image_directory / "shop/four.png")
    shutil.rmtree(image_directory / "café")
    index_images(collection, image_directory)
    assert {image.path: (image.label, image.metadata) for image in collection.images()} == {
        "shop/two.png": ("own", {"origin": "Bali", "sku": "1"}),
        "shop/four.png": ("new", {"origin": "Bali", "sku": "2"}),
        "shop/three.png": ("new", {"origin": "Bali", "sku": "4"}),
        "shop/same.png": ("new", {"origin": "Bali"}),
    }


def test_a_resumed_run_applies_the_metadata_file_of_the_interrupted_run(
    collection, image_directory, write_csv
):
    def interrupt_embedding(stage, _done_count, _total_count):
        if stage == "Embedding":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        index_images(
            collection, image_directory, metadata=write_csv(BASE_CSV), progress=interrupt_embedding
        )
    assert collection.get_info().images == 0
    index_images(collection, image_directory)
    assert get_attributes_by_path(collection.images()) == EXPECTED_ATTRIBUTES


@pytest.mark.parametrize(
    ("encoding", "value"),
    [
        ("cp1250", "Ręcznie tkany szal z jedwabiu, barwiony indygo; żółty obrus lniany z Łodzi"),
        ("cp1251", "Платок ручной работы из натурального шёлка"),
        ("cp1254", "El dokuması ipek şal, çivit ile boyanmış; Ödemiş ipeğinden"),  # noqa: RUF001
        ("cp932", "手織りの絹のスカーフ、藍で染めました"),
        ("gb18030", "手工编织的丝绸围巾,用靛蓝染色"),
    ],
)
def test_a_confidently_detected_encoding_is_reported(write_csv, encoding, value):
    text = f'path,label\r\none,"{value}"\r\n'
    table = read_metadata_file(write_csv(text.encode(encoding)))
    assert table.rows[-1].label == value
    assert format_message(table.encoding_warning, Interface.CLI) == (
        f"m.csv was decoded as {encoding}, so line 2 has {value!r}; "
        "if that is wrong, give its --encoding."
    )
    assert read_metadata_file(write_csv(text)).encoding_warning is None


@pytest.mark.parametrize("ascii_row_count", [0, 3000])
@pytest.mark.parametrize(
    ("encoding", "value"),
    [("cp1250", "Łódź"), ("cp1251", "Шёлк"), ("cp1252", "Año"), ("cp1254", "Kuşadas\u0131")],
)
def test_an_uncertain_encoding_stops_the_run(write_csv, encoding, value, ascii_row_count):
    text = "path,label\r\n" + "shop/two.png,plain\r\n" * ascii_row_count + f"one.png,{value}\r\n"
    with pytest.raises(SerupaError, match=f"Line {ascii_row_count + 2} .*set `encoding=`"):
        read_metadata_file(write_csv(text.encode(encoding)))


def test_a_declared_encoding_is_stored_and_yields_to_unicode(
    collection, image_directory, write_csv
):
    for encoding, label, options in [
        ("cp1250", "Łódź", {"encoding": "cp1250"}),
        ("cp1250", "Płock", {}),
        ("ascii", "Radom", {}),
        ("cp1250", "Łęczna", {}),
        ("utf-8", "Łomża", {}),
    ]:
        metadata_path = write_csv(f"path,label\ntwo,{label}\n".encode(encoding))
        index_images(collection, image_directory, metadata=metadata_path, **options)
        assert get_attributes_by_path(collection.images()) == {"shop/two.png": (label, {})}
    metadata_path.write_bytes(metadata_path.read_bytes() + b"one,Krak\xf3w\n")
    with pytest.raises(SerupaError, match=r"Line 3 .*can't be detected"):
        index_images(collection, image_directory, metadata=metadata_path)


@pytest.mark.parametrize(
    "titles",
    [
        ['"Morning mist” poster', "Plain mat", 'Round tray 12"', "Cup"],
        ['"Harbour" print', '"A" and "B"', '12" x 3"', '"open'],
        ['"open', '"open again', 'closed"', "Cup"],
    ],
)
@pytest.mark.parametrize("columns", [(0, 1, 2), (1, 0, 2), (0, 2, 1)])
def test_quotation_marks_are_text_in_unquoted_tsv(write_csv, titles, columns):
    rows = [(f"{index}.png", title, "9") for index, title in enumerate(titles)]
    lines = ("\t".join(row[i] for i in columns) for row in [("path", "title", "price"), *rows])
    table = read_metadata_file(write_csv("\n".join(lines)))
    assert [(row.path, row.metadata["title"], row.metadata["price"]) for row in table.rows] == rows


def test_a_short_row_between_stray_quotation_marks_stays_a_row(write_csv):
    content = 'id\ttitle\tpath\tprice\nq1\t"big\t1.png\t1\nq2\tx\nq3\t12"\t3.png\n'
    rows = read_metadata_file(write_csv(content)).rows
    assert [(row.metadata["id"], row.path) for row in rows] == [
        ("q1", "1.png"),
        ("q2", ""),
        ("q3", "3.png"),
    ]


@given(
    st.lists(st.tuples(*[st.text('ab" ,;\t\n', max_size=8)] * 2), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
)
@settings(max_examples=300)
def test_a_correctly_quoted_file_is_read_back(tmp_path, values, delimiter):
    with open(tmp_path / "m.csv", "w", newline="") as file:
        rows = [
            (f"{index}.png", first, "x", second) for index, (first, second) in enumerate(values)
        ]
        csv.writer(file, delimiter=delimiter).writerows([("path", "a\nb", "c", "d"), *rows])
    actual = [
        (row.path, row.metadata.get("a b", ""), row.metadata["c"], row.metadata.get("d", ""))
        for row in read_metadata_file(tmp_path / "m.csv").rows
    ]
    assert actual == [tuple(map(str.strip, row)) for row in rows]


def test_several_path_columns_and_repeated_list_columns_are_combined(match_csv):
    content = 'front,back,tag,tag\none.png,"shop/two.png, shop/same.png",red,silk; wool\n'
    attributes = match_csv(content, paths=("front", "back"), lists=("tag",))
    tags = {path: fields["tag"] for path, (_, fields) in attributes.items() if fields}
    assert list(tags) == ["café/one.png", "shop/same.png", "shop/two.png"]
    assert list(tags.values()) == [["red", "silk", "wool"]] * 3


def test_an_explicit_encoding_and_corrupt_utf8_are_decoded_strictly(write_csv):
    path = write_csv("path,label\none,Łódź\n".encode("cp1250"))
    table = read_metadata_file(path, "cp1250")
    assert (table.rows, table.encoding_warning) == ([(2, "one", "Łódź", {}, None)], None)
    with pytest.raises(SerupaError, match=r"Line 2 of m.csv has a byte that isn't utf-8 \(0xa3\)"):
        read_metadata_file(path, "utf-8")
    with pytest.raises(SerupaError, match="no text encoding 'base64'"):
        read_metadata_file(path, "base64")
    for valid_label in ("Батик", "crème"):
        path = write_csv(f"path,label\none,{valid_label}\n".encode() + b"two,caf\xe9\n")
        with pytest.raises(SerupaError, match=r"Line 3 .* \(0xe9\)"):
            read_metadata_file(path)
