"""The tables and XML feeds that shops and museums export, as URL manifests."""

import re

import openpyxl
import pytest
from odf import opendocument, table, text

from harness.images import make_png, write_files
from harness.programs import run_cli
from serupa.collection import Collection
from serupa.errors import SerupaError
from serupa.messages import Interface, format_message
from tests.support.collections import get_counts
from tests.support.manifests import get_records_by_url_path, index_private_urls

MERCHANT_NAMESPACE = 'xmlns:g="http://base.google.com/ns/1.0"'
SHOPIFY_HEADERS = [
    "Handle,Title,Vendor,Option1 Value,Variant SKU,Variant Price,Image Src,Image Position,"
    "Image Alt Text,Variant Image",
    "URL handle,Title,Vendor,Option1 value,SKU,Price,Product image URL,Image position,"
    "Image alt text,Variant image URL",
]


@pytest.fixture
def collection(tmp_path):
    with Collection(tmp_path / "collection") as empty_collection:
        yield empty_collection


@pytest.fixture
def index_feed(collection, server):
    """A function that indexes a manifest, and returns its records by the paths of their URLs."""

    def index_manifest(manifest, **options):
        report = index_private_urls(collection, manifest, **options)
        assert (report.skipped, report.withheld) == (0, None)
        return get_records_by_url_path(collection, server)

    return index_manifest


@pytest.mark.parametrize("header", SHOPIFY_HEADERS)
def test_shopify_rows_with_one_handle_are_one_product(index_feed, write_manifest, header):
    rows = [
        "scarf,Scarf,Loom,Red S,R-S,24,@/0,1,All colours,@/1",
        "basket,Basket,Marsh,Default,B,41,@/4,1,,",
        "scarf,,,Red L,R-L,24,@/1,2,Folded,@/1",
        "scarf,,,Blue S,B-S,24,@/2,3,,@/3",
        "basket,,,,,,@/5,2,,",
        "mat,Mat,Marsh,Short,M-1,5,@/6,1,,",
        "mat,,,Long,M-2,,@/7,2,,",
        "mat,,,,,,@/8,3,,",
    ]
    names = header.split(",")
    records = index_feed(write_manifest(*rows, header=header), key_column=names[0])
    assert {
        path: (record.key, *(record.metadata.get(names[index]) for index in (1, 2, 4, 5, 8)))
        for path, record in records.items()
    } == {
        "/0": ("scarf", "Scarf", "Loom", None, "24", "All colours"),
        "/1": ("scarf~2", "Scarf", "Loom", ["R-S", "R-L"], "24", "Folded"),
        "/2": ("scarf~3", "Scarf", "Loom", None, "24", None),
        "/3": ("scarf~4", "Scarf", "Loom", "B-S", "24", None),
        "/4": ("basket", "Basket", "Marsh", "B", "41", None),
        "/5": ("basket~2", "Basket", "Marsh", "B", "41", None),
        "/6": ("mat", "Mat", "Marsh", "M-1", "5", None),
        "/7": ("mat~2", "Mat", "Marsh", "M-2", None, None),
        "/8": ("mat~3", "Mat", "Marsh", None, None, None),
    }


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id|image_link|additional_image_link", "g1|@/0|@/1,@/2"),
        ("id|image link|additional image link", "g1|@/0|@/1, @/2"),
        ("id|additional_image_link|image_link|additional_image_link", "g1|@/1|@/0|@/2"),
    ],
)
def test_merchant_additional_images_are_indexed(index_feed, write_manifest, header, row):
    manifest = write_manifest(row.replace("|", "\t"), header=header.replace("|", "\t"))
    records = index_feed(manifest, key_column="id")
    assert [(path, record.key, record.metadata) for path, record in records.items()] == [
        (f"/{number}", key, {"id": "g1"}) for number, key in enumerate(["g1", "g1~2", "g1~3"])
    ]


@pytest.mark.slow
def test_other_image_columns_are_named_and_can_be_added(write_manifest, server, tmp_path):
    server.routes |= {"/a.jpg": make_png(20), "/b.jpg": make_png(21)}
    header = "sku,link,image_url,Back,Detail photo"
    manifest = write_manifest("A,@/page,@/0,@/a.jpg,@/2", "B,@/page,@/1,@/b.jpg,", header=header)

    def run_index(*arguments):
        return run_cli("index", *arguments, collection=tmp_path / "collection").stdout

    output = run_index(manifest, "--allow-private", "--encoder", "lbp")
    assert re.match(r"2 added.*image URLs too: Back, Detail photo\.", output, re.DOTALL)
    assert output.endswith("image_url --path-column Back --path-column 'Detail photo'\n")
    output = run_index("--path-column", "image_url", "--path-column", "Back")
    assert re.match(r"2 added, 2 changed.*image URLs too: Detail photo\.", output, re.DOTALL)
    assert run_index().startswith("0 added, 0 changed, 0 moved, 0 removed")


@pytest.mark.parametrize(
    ("header", "row", "expected_paths"),
    [
        ("Title,URL,ImageURL", "a,@/page,@/0", ["/0"]),
        ("id,thumbnailUrl,url", "a,@/0,@/page", ["/0"]),
        ("id,thumbnailUrl,url", "a,@/0,@/a.jpg", ["/a.jpg"]),
        ("photo_url,photo_image_url,photographer_url", "@/page,@/0,@/page", ["/0"]),
        ("Name;Price;Images", "a;1,50;@/0, @/1", ["/0", "/1"]),
        ("Name,Files", 'a,"front (1).jpg (@/0),back.jpg (@/b%20(2).jpg)"', ["/0", "/b%20(2).jpg"]),
        ("Name,Attachments", 'a,"front.jpg(@/0), back.jpg(@/1)"', ["/0", "/1"]),
        ("Name,Photos", 'a,"[""@/0"", ""@/1""]"', ["/0", "/1"]),
        ("Name,Files", "a,a.jpg (@/0) b.jpg (@/1)", ["/0", "/1"]),
        ("Name,Photos", 'a,"[""@/\\u0030""]"', ["/0"]),
        ("Name,Photos", 'a,"{@/0,@/1}"', ["/0", "/1"]),
        ("Name,Photos", """a,"['@/0', '@/1']\"""", ["/0", "/1"]),
        ("Name,Photos", 'a,"[{""url"": ""@/0""}]"\nb,n/a\nc,-', ["/0"]),
        ("url,brand_logo,page", "@/0,@/a.jpg,@/File:a.jpg", ["/0"]),
        ("URL,source_image", "@/page,@/0", ["/0"]),
        ("Stock list\n\nName,Note,Scan", "a,,@/a.jpg", ["/a.jpg"]),
    ],
)
def test_the_column_of_images_is_detected(
    index_feed, write_manifest, server, header, row, expected_paths
):
    server.routes |= {"/a.jpg": make_png(20), "/b%20(2).jpg": make_png(21)}
    assert list(index_feed(write_manifest(row, header=header))) == expected_paths


def test_a_detected_column_is_kept_when_another_appears(index_feed, write_manifest):
    index_feed(write_manifest("@/0"))
    assert list(index_feed(write_manifest("@/0,@/1", header="url,thumbnailUrl"))) == ["/0"]


def test_a_manifests_encoding_is_stored(index_feed, write_manifest):
    manifest = write_manifest("@/0,Łódź", header="url,label")
    manifest.write_bytes(manifest.read_text().encode("cp1250"))
    index_feed(manifest, encoding="cp1250")
    assert index_feed([])["/0"].label == "Łódź"
    other_manifest = write_manifest("@/1,Año", header="url,label", name="other.csv")
    other_manifest.write_bytes(other_manifest.read_text().encode("cp1252"))
    with pytest.raises(SerupaError, match=r"other\.csv .*can't be detected"):
        index_feed([manifest, other_manifest])


def test_an_xlsx_cells_link_is_its_url(index_feed, server, tmp_path):
    workbook = openpyxl.Workbook()
    formulas = f'=HYPERLINK("{server.url}/1","View")', f'=_xlfn.IMAGE("{server.url}/2")'
    for row in [["Photo", "Shop"], ["View photo", "Visit"], *zip(formulas), [f"{server.url}/3"]]:
        workbook.active.append(row)
    for address, path in {"A2": "/0", "B2": "/page", "A5": "/outdated"}.items():
        workbook.active[address].hyperlink = server.url + path
    workbook.save(tmp_path / "feed.xlsx")
    records = index_feed(tmp_path / "feed.xlsx")
    assert (list(records), records["/0"].metadata) == (["/0", "/1", "/2", "/3"], {"Shop": "Visit"})


def test_an_ods_cells_link_is_its_url_and_an_error_is_empty(index_feed, server, tmp_path):
    workbook, sheet = opendocument.OpenDocumentSpreadsheet(), table.Table(name="Stock")
    (link := text.P()).addElement(text.A(href=f"{server.url}/0", text="View photo"))
    for paragraphs in (
        [text.P(text="image_url"), text.P(text="label")],
        [link, text.P(text="#N/A")],
    ):
        sheet.addElement(row := table.TableRow())
        for paragraph in paragraphs:
            row.addElement(cell := table.TableCell())
            cell.addElement(paragraph)
    cell.setAttribute("formula", "of:=NA()")
    workbook.spreadsheet.addElement(sheet)
    workbook.save(tmp_path / "feed.ods")
    assert index_feed(tmp_path / "feed.ods")["/0"].label is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
@pytest.mark.parametrize(
    "template",
    [
        "<rss {}><channel><title>Shop</title><item>{}<link>L</link></item></channel></rss>",
        '<feed xmlns="urn:atom" {}><entry><id>x</id>{}<link href="L"/></entry></feed>',
        '<rdf:RDF xmlns:rdf="urn:rdf" {}><channel/><item>{}<link>L</link></item></rdf:RDF>',
    ],
)
def test_merchant_xml_feeds_are_read(index_feed, server, tmp_path, template, encoding):
    item = f"""<g:id>g1</g:id><title><![CDATA[Crème & <b>]]></title>
        <g:image_link>
          {server.url}/0
        </g:image_link>
        <g:additional_image_link>{server.url}/1</g:additional_image_link>
        <g:additional_image_link>{server.url}/2</g:additional_image_link>
        <g:product_type>A &gt; B</g:product_type><g:product_type>C</g:product_type>
        <g:shipping><g:country>US</g:country> <g:price>5 USD</g:price></g:shipping>"""
    declaration = f'{"\n" * (encoding == "utf-8")}<?xml version="1.0" encoding="{encoding}"?>'
    document = declaration + template.format(MERCHANT_NAMESPACE, item)
    write_files(tmp_path, {"feed.xml": document.encode(encoding)})
    records = index_feed(tmp_path / "feed.xml", key_column="id", label_column="title")
    assert [record.key for record in records.values()] == ["g1", "g1~2", "g1~3"]
    assert (records["/2"].label, records["/2"].metadata) == (
        "Crème & <b>",
        {"id": "g1", "product_type": ["A > B", "C"], "shipping": "US:5 USD", "link": "L"},
    )


def test_a_manifest_is_downloaded_in_each_run(collection, server):
    server.routes["/feed?token=1"] = f"url\n{server.url}/0\n".encode()
    url = f"{server.url}/feed?token=1"
    with pytest.raises(SerupaError, match="private address"):
        collection.index(url, encoder="lbp")
    assert get_counts(index_private_urls(collection, url)) == {"added": 1}
    server.routes["/feed?token=1"] += f"{server.url}/1".encode()
    assert get_counts(collection.index()) == {"added": 1}
    del server.routes["/feed?token=1"]
    with pytest.raises(SerupaError, match=r"/feed can't be read.*404"):
        collection.index(prune=True)
    assert [(source.name, source.images) for source in collection.sources()] == [("feed", 2)]


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("a.png", make_png(1), "is a single PNG image; give its directory"),
        ("a.pdf", b"%PDF-1.7", r"is a \.pdf file \(application/pdf\)"),
        ("a.xml.gz", b"", r"is a \.gz file \(gzip\)"),
        ("photo", make_png(1), "not CSV text, but image/png"),
        ("a.xml", b'<?xml version="1.0"?><urlset/>', "XML document of <urlset>"),
        ("a.xml", b"<!DOCTYPE html><html>", "is a web page"),
        ("a.xml", b"<rss><channel><item>", "not well-formed XML .* line 1"),
        ("a.xml", b'<!DOCTYPE rss [<!ENTITY e "x">]><rss>&e;</rss>', "declares XML entities"),
        ("a.json", b'[{"a": 1}]', "JSON, but not a IIIF manifest"),
        ("a.json", b'{"type": "Manif', "not valid JSON"),
        ("a.csv", b"path\na.png", "has no URLs.*give it as --metadata"),
        ("a.csv", b"http://a.invalid/a.png\nhttp://a.invalid/b.png", "add the header line `url`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_for_another_kind_of_file_names_it(
    collection, tmp_path, name, content, expected_error
):
    with pytest.raises(SerupaError) as raised:
        index_private_urls(collection, write_files(tmp_path, {name: content}) / name)
    assert re.search(expected_error, format_message(raised.value, Interface.CLI))


@pytest.mark.parametrize(
    ("case", "expected_numbers"),
    [
        ("attachment-cells", [1, 2, 3, 5]),
        ("merchant-additional-images", [1, 2, 3, 5, 6, 7, 9, 10, 11]),
        ("merchant-xml-feed", [1, 2, 3]),
        ("page-url-column", [1, 2, 4]),
        ("shopify-continuation-rows", [1, 2, 3, 4, 5]),
        ("tsv-literal-quotes", [1, 2, 3, 4]),
        ("xlsx-hyperlink-cells", [1, 2, 3]),
    ],
)
def test_reported_feeds_list_their_images(data, collection, case, expected_numbers):
    [path] = (data / "cases" / case).iterdir()
    changes = collection.index(path, dry_run=True).plan
    assert sorted(change.path.rpartition("/img/")[2] for change in changes) == [
        f"p{number:02}.jpg" for number in expected_numbers
    ]
