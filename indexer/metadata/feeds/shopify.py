"""Regroups a Shopify product export, so that each image gets one complete row.

The rows with one handle are one product. Only the first has the product's own values. Each row
also has one of the variants and one of the images, which are unrelated to each other, except for
the image in a variant's own column.
"""

import re
from collections.abc import Iterable, Iterator

from serupa.indexer.metadata.header import TableHeader, simplify_column_name
from serupa.indexer.metadata.table import NumberedRow, combine_cells

# Each pattern matches the simplified names of both the old and the new headers.
_HANDLE_COLUMN = re.compile("(url)?handle")
_GALLERY_COLUMN = re.compile("imagesrc|productimageurl")
_VARIANT_IMAGE_COLUMN = re.compile("variantimage(url)?")
_POSITION_COLUMN = re.compile("imageposition")
_IMAGE_COLUMN = re.compile("imageposition|imagealttext")
_VARIANT_COLUMN = re.compile(
    r"(variant|option\dvalue|sku|barcode|price|compareat|costperitem|chargetax|taxcode|unitprice"
    r"|inventory|continueselling|weight|requiresshipping|fulfillment|packedproduct"
    r"|googleshopping(mpn|manufacturerpart))"
    r"(?!.*productmetafields).*"
)

type _Row = list[str]


def _find_columns(header: TableHeader, pattern: re.Pattern[str]) -> list[int]:
    names = map(simplify_column_name, header.column_names)
    return [index for index, name in enumerate(names) if pattern.fullmatch(name)]


def is_shopify_export(header: TableHeader) -> bool:
    return all(_find_columns(header, pattern) for pattern in (_HANDLE_COLUMN, _GALLERY_COLUMN))


def iter_image_rows(header: TableHeader, rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    """Yield a row for each image, with its product's first line number. `rows` have full width."""
    handle_index = _find_columns(header, _HANDLE_COLUMN)[0]
    products: dict[str | int, tuple[int, list[_Row]]] = {}
    for line_number, row in rows:
        products.setdefault(row[handle_index] or line_number, (line_number, []))[1].append(row)
    builder = _ImageRowBuilder(header)
    for line_number, product_rows in products.values():
        yield from ((line_number, row) for row in builder.build_rows(product_rows))


class _ImageRowBuilder:
    def __init__(self, header: TableHeader) -> None:
        self._path_indices = path_indices = header.path_indices
        variant_image_indices = _find_columns(header, _VARIANT_IMAGE_COLUMN)
        self._variant_image_indices = [i for i in path_indices if i in variant_image_indices]
        self._gallery_indices = [i for i in path_indices if i not in variant_image_indices]
        self._position_indices = _find_columns(header, _POSITION_COLUMN)
        self._image_indices = _find_columns(header, _IMAGE_COLUMN)
        self._variant_indices = _find_columns(header, _VARIANT_COLUMN)

    def build_rows(self, rows: list[_Row]) -> Iterator[_Row]:
        product = [next(filter(None, cells), "") for cells in zip(*rows, strict=True)]
        variants = list(filter(self._has_variant, rows))
        for index in self._variant_indices:  # Only a value that all variants share is inherited.
            if any(variant[index] != product[index] for variant in variants):
                product[index] = ""
        gallery = _group_by_image(sorted(rows, key=self._get_position), self._gallery_indices)
        variants_by_image = _group_by_image(rows, self._variant_image_indices)
        for image in gallery | variants_by_image:
            row = (gallery.get(image) or variants_by_image[image])[0]
            cells = [cell or inherited for cell, inherited in zip(row, product, strict=True)]
            for index in self._image_indices:
                cells[index] = row[index] if image in gallery else ""
            has_other_image = any(row[index] for index in self._variant_image_indices)
            image_variants = variants_by_image.get(image) or ([] if has_other_image else [row])
            for index in self._variant_indices:
                cells[index] = combine_cells(v[index] for v in image_variants) or product[index]
            for index in self._path_indices:
                cells[index] = image if index == self._path_indices[0] else ""
            yield cells

    def _has_variant(self, row: _Row) -> bool:
        return any(row[index] for index in self._variant_indices)

    def _get_position(self, row: _Row) -> tuple[bool, int, str]:
        """Return a key that sorts digit strings numerically, and an empty cell last."""
        position = "".join(row[index] for index in self._position_indices)
        return not position, len(position), position


def _group_by_image(rows: list[_Row], image_indices: list[int]) -> dict[str, list[_Row]]:
    rows_by_image: dict[str, list[_Row]] = {}
    for row in rows:
        for image in filter(None, (row[index] for index in image_indices)):
            rows_by_image.setdefault(image, []).append(row)
    return rows_by_image
