"""Fixtures for the tests of the page."""

from datetime import date, timedelta

import pytest

from harness.images import encode_image, make_collage, write_files
from harness.programs import run_cli, start_server

LONG_PATH = "a very long way down/" * 11 + "end/01.jpg"


@pytest.fixture(scope="session")
def product_service(tmp_path_factory):
    """A service of 70 products with keys and fields. Tests share it, so none may change it."""
    directory = tmp_path_factory.mktemp("products")
    paths = [LONG_PATH if n == 1 else f"kind {n % 3}/{n:02}.jpg" for n in range(70)]
    files = {
        path: encode_image(make_collage(n, (240, 200)), "JPEG") for n, path in enumerate(paths)
    }
    write_files(directory / "images", files)
    rows = (
        f'{path},K-{n},{n // 4}-a,{["red", "كحلي"][n % 2]},{n}.50,"=one\ntwo",'
        f"{date(2024, 1, 1) + timedelta(n)},باتيك 2 من جاوة!"
        for n, path in enumerate(paths)
    )
    header = "path,number,SKU,dc:colour,price,note,made,title"
    (directory / "m.csv").write_text("\n".join([header, *rows]), "utf-8")
    options = "--encoder", "lbp", "--metadata", directory / "m.csv", "--key-column", "number"
    run_cli("index", directory / "images", *options, collection=directory / "c")
    with start_server(directory / "c") as client:
        yield client
