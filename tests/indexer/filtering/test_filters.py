"""Filters and facets, compared with a reference implementation on each database backend."""

import operator
from collections import Counter
from datetime import date, timedelta

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from serupa.errors import InvalidValueError, PrivateFieldError
from serupa.indexer.filtering import cache
from serupa.indexer.filtering.cache import FilterCache
from serupa.indexer.filtering.filters import Filter
from serupa.indexer.metadata.fields import ImageAttributes, build_upload_attributes
from serupa.messages import Interface, format_message
from tests.support.collections import store_vectors
from tests.support.vectors import make_clustered_vectors

OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
}


def get_price(row):
    return row * 37 % 500 / 10


def get_date(row):
    return date(2023, 12, 1) + timedelta(row % 90)


def get_sizes(row):
    return ["S", "M", "L"][row % 3 : row % 4]


def make_attributes(row):
    metadata = {
        "Made": f"{get_date(row):%d/%m/%Y}",
        "sizes": get_sizes(row),
        "dc:creator": f"a:{row % 7}",
    }
    if row % 11:
        metadata["price"] = f"{get_price(row):.2f} €".replace(".", ",")
    return ImageAttributes(f"{row}", f"kind {row % 5}", metadata)


def sample_conditions(rng, count):
    """Return `count` random filter expressions, each mapped to its reference predicate on a row."""
    price_operator, date_operator = rng.choice(list(OPERATORS), 2)
    compare_prices, compare_dates = OPERATORS[price_operator], OPERATORS[date_operator]
    price, day = get_price(int(rng.integers(99))), get_date(int(rng.integers(99)))
    remainder = rng.integers(5)
    conditions = [
        (
            f"price{price_operator}{price}",
            lambda row: row % 11 and compare_prices(get_price(row), price),
        ),
        (f"made {date_operator} {day}", lambda row: compare_dates(get_date(row), day)),
        ("made<=2024-01", lambda row: get_date(row) < date(2024, 2, 1)),
        ("MADE>2023", lambda row: get_date(row).year > 2023),
        (f"price!={price}", lambda row: not (row % 11 and get_price(row) == price)),
        ("sizes:M", lambda row: "M" in get_sizes(row)),
        ("sizes!=L", lambda row: "L" not in get_sizes(row)),
        (f"dc:creator:a:{remainder}", lambda row: row % 7 == remainder),
        (f"label!=kind {remainder}", lambda row: row % 5 != remainder),
    ]
    return dict(conditions[index] for index in rng.choice(len(conditions), count, replace=False))


def find_matching_rows(conditions, row_count):
    return [row for row in range(row_count) if all(check(row) for check in conditions.values())]


def get_rows(records):
    """Return the row of `store_vectors` that each record came from."""
    return [record.id - 1 for record in records]


def store_values(collection, *values):
    """Add one image for each of `values`, which becomes its field `a`."""
    remaining = iter(values)
    store_vectors(
        collection,
        make_clustered_vectors(len(values), len(values)),
        "cosine",
        lambda _: build_upload_attributes("", None, {"a": next(remaining)}),
    )


def filter_values(collection, *expressions):
    """Return the field `a` of each image that matches `expressions`."""
    return [record.metadata["a"] for record in collection.images(where=expressions)]


@pytest.fixture
def vectors(collection):
    """The vectors of 1500 images, which are added to `collection` with `make_attributes`."""
    vectors = make_clustered_vectors(1, 1500)
    store_vectors(collection, vectors, "euclidean", make_attributes)
    return vectors


def iter_filter_cases(row_count):
    """Yield 40 random lists of filter expressions, each with the rows that it must match."""
    rng = np.random.default_rng(0)
    for _ in range(40):
        conditions = sample_conditions(rng, rng.integers(1, 4))
        yield list(conditions), find_matching_rows(conditions, row_count)


@pytest.mark.slow
def test_filtered_pages_match_the_reference(collection, vectors):
    for where, expected_rows in iter_filter_cases(len(vectors)):
        assert get_rows(collection.list_page(where=where, limit=2000)) == expected_rows, where
        assert get_rows(collection.list_page(where=where, limit=3)) == expected_rows[:3]


def test_filtered_searches_match_the_reference(collection, vectors):
    queries, cases = make_clustered_vectors(2, 40), iter_filter_cases(len(vectors))
    for query, (where, expected_rows) in zip(queries, cases, strict=True):
        nearest_rows = sorted(expected_rows, key=cdist([query], vectors)[0].__getitem__)
        assert get_rows(collection.search(vector=query, where=where)) == nearest_rows[:16], where
        reranked = collection.search(vector=query, where=where, ranking="context", k=150)
        assert set(get_rows(reranked)) == set(nearest_rows[:150])


def test_facet_counts_match_the_reference(collection, vectors):
    for where, expected_rows in iter_filter_cases(len(vectors)):
        assert collection.values("Sizes", where=where) == Counter(
            size for row in expected_rows for size in get_sizes(row)
        )
        assert collection.values("label", where=where) == Counter(
            f"kind {row % 5}" for row in expected_rows
        )


def test_field_types_are_inferred_from_the_values(collection, vectors):
    assert [
        (field.name, field.kind, field.has_lists, field.values) for field in collection.fields()
    ] == [
        ("dc:creator", "text", False, 7),
        ("Made", "date", False, 90),
        ("price", "number", False, 500),
        ("sizes", "text", True, 3),
    ]


def test_values_keep_their_text_and_compare_numerically(collection):
    values = ["00412", "11.90", "on request"]
    store_values(collection, *values)
    assert filter_values(collection, "a=412", "a=11.9", "a=on request") == values
    assert filter_values(collection, "a:412", "a:11.9") == []
    assert filter_values(collection, "a>=12") == ["00412"]


def test_an_ambiguous_number_is_rejected_until_its_notation_is_known(collection):
    store_values(collection, "150.000", "75.000", "900")
    with pytest.raises(InvalidValueError, match=r"value '\d+\.000'.* thousands separator") as error:
        filter_values(collection, "a<1000")
    assert "`set_notation(decimal_mark=)`" in str(error.value)
    assert "`serupa notation --decimal-mark`" in format_message(error.value, Interface.CLI)
    assert filter_values(collection, "a:75.000") == ["75.000"]
    collection.set_notation(decimal_mark=",")
    assert filter_values(collection, "a<100000") == ["75.000", "900"]
    with pytest.raises(InvalidValueError, match=r"write 1500 or 1\.5"):
        filter_values(collection, "a<1.500")
    # Neither one outlier nor a JSON number overrides the notation.
    store_values(collection, "0.5")
    collection.edit(3, metadata={"a": 1.125})
    assert filter_values(collection, "a<100") == ["1.125", "0.5"]
    # Nor do any number of later values.
    store_values(collection, "0.25", "0.75", "0.1", "0.2")
    assert filter_values(collection, "a>1", "a<100") == ["1.125"]


def test_a_typed_number_is_not_ambiguous(collection):
    store_values(collection, 1.234, 2.125)
    assert filter_values(collection, "a<1.500") == ["1.234"]


def test_equality_matches_the_unit_in_a_field_of_mixed_units(collection):
    store_values(collection, "45 cm", "45 m")
    assert filter_values(collection, "a=45 cm") == ["45 cm"]
    assert filter_values(collection, "a!=45 cm") == ["45 m"]


@pytest.mark.parametrize(
    ("values", "expression", "expected_message"),
    [
        (["03/04/2024"], "a>2024", "'03/04/2024', which may have the day or the month first"),
        (["03/04/2024", "03/05/2024", "13/04/2024", "04/13/2024"], "a>2024", "day or the month"),
        (["2024-01-01"], "a>03/04/2024", "use ISO 8601"),
        (["3/4/24"], "a>2024", "two-digit year"),
        (["45 cm", "1.2 m"], "a>3", "mixes the units (cm and m|m and cm)"),
        (["45 cm"], "a>3 m", "which is in cm"),
        (["red"], "a>3", "no numbers or dates"),
        (["3"], "a>cheap", "no number or date"),
        (["3"], "b:3", "no field 'b'; choose from label, a"),
        (["3"], "a", "such as colour:red"),
    ],
)
def test_an_invalid_filter_is_rejected(collection, values, expression, expected_message):
    store_values(collection, *values)
    with pytest.raises(InvalidValueError, match=expected_message):
        filter_values(collection, expression)


def test_a_private_field_and_a_nonexistent_field_give_the_same_error(collection):
    store_vectors(
        collection,
        make_clustered_vectors(1, 2),
        "cosine",
        lambda _: ImageAttributes("", None, {"a": "b:c", "a:b": "c", "cost": "1"}),
    )
    public_view = collection.restrict_fields(frozenset({"a", "unused"}))
    assert filter_values(public_view, "a:b:c") == ["b:c"] * 2
    assert filter_values(public_view, "a:b<2") == []
    messages = set()
    for name in ("cost", "nonexistent"):
        with pytest.raises(PrivateFieldError) as error:
            filter_values(public_view, f"{name}>1")
        messages.add(str(error.value).replace(name, ""))
    assert len(messages) == 1
    with pytest.raises(InvalidValueError, match=r"choose from label, a\.$"):
        filter_values(public_view, "unused:1")


@pytest.mark.parametrize("prefilter_budget", [0, 1])
def test_edits_update_the_filter_cache_incrementally(collection, monkeypatch, prefilter_budget):
    monkeypatch.setattr(cache, "_PREFILTER_BUDGET_FRACTION", prefilter_budget)
    vectors, where = make_clustered_vectors(1, 1500), ["price=3.7", "label!=kind 0"]
    store_vectors(collection, vectors, "cosine", make_attributes)
    assert {hit.id for hit in collection.search(vector=vectors[9], where=where)} == {2, 502}
    statements, stream_rows = [], cache._stream_rows

    def record_statement(reader, query):
        statements.append(str(query))
        return stream_rows(reader, query)

    monkeypatch.setattr(cache, "_stream_rows", record_statement)
    collection.edit(700, metadata={"price": "3,7"})
    collection.edit(2, metadata={"price": None})
    collection.edit(502, label="kind 0")
    assert {hit.id for hit in collection.search(vector=vectors[9], where=where)} == {700}
    assert statements
    assert all("revision" in statement for statement in statements)


def test_the_filter_cache_matches_the_reference(collection):
    store_vectors(collection, make_clustered_vectors(1, 400), "cosine", make_attributes)
    filter_cache, rng = FilterCache(), np.random.default_rng(0)
    with collection.catalog.read_transaction() as reader:
        for _ in range(60):
            conditions = sample_conditions(rng, 2)
            predicates = reader.compile_filter(Filter(expressions=tuple(conditions)))
            get_allowed_ids = filter_cache.evaluate_predicates(reader, predicates, "label")
            expected_ids = [row + 1 for row in find_matching_rows(conditions, 400) if row % 5]
            assert sorted(get_allowed_ids(["kind 0"])) == expected_ids, list(conditions)
        predicates = reader.compile_filter(Filter(expressions=("price<3", "made>2023")))
        assert filter_cache.is_cached(predicates)


def test_a_selective_filter_gives_the_exact_nearest_neighbours(collection):
    vectors = make_clustered_vectors(1, 6000)
    store_vectors(collection, vectors, "cosine", lambda row: ImageAttributes("", f"{row % 33}", {}))
    hits = collection.search(vector=vectors[1], label="0", ranking="context", k=150)
    distances = cdist(vectors[1:2], vectors, "cosine")[0]
    nearest_rows = sorted(range(0, 6000, 33), key=distances.__getitem__)
    assert set(get_rows(hits)) == set(nearest_rows[:150])


@pytest.mark.parametrize("ranking", ["plain", "context"])
def test_pages_are_consistent_and_grouping_excludes_the_examples_group(collection, ranking):
    store_vectors(
        collection,
        make_clustered_vectors(1, 600),
        "cosine",
        lambda row: ImageAttributes("", None, {"sku": f"{row % 200}"}),
    )

    def search_similar(**options):
        return collection.search(like=1, ranking=ranking, **options)

    for group_by, expected_count in ((None, 599), ("SKU", 199)):
        all_hits = search_similar(k=1000, group_by=group_by)
        assert len(all_hits) == expected_count
        pages = (
            search_similar(k=50, offset=offset, group_by=group_by) for offset in range(0, 650, 50)
        )
        assert [hit for page in pages for hit in page] == all_hits
    assert "0" not in {hit.metadata["sku"] for hit in all_hits}
    with pytest.raises(InvalidValueError, match="group_by: There is no field 'skus'"):
        search_similar(group_by="skus")
