"""A model-based test: after any history, no record shows a value that was given to another.

The products share three images and three URLs, and their prices include ambiguous values.
"""

import csv
import hashlib
import shutil
from dataclasses import dataclass, field
from itertools import count

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import serupa
from harness.images import make_png, write_files
from harness.web_server import MockWebServer

PRICES = {"11,90": 11.9, "20,99": 20.99, "7": 7, "1.250": 1250, "2024-05-12": None, "ask": None}
"""The value of each text in a field with a decimal comma."""
TYPED_PRICE = 1.125
SHARED_SEEDS = st.integers(0, 2)
INDICES = st.integers(0, 99)
TEXT_PRICES = st.sampled_from(list(PRICES))


@dataclass
class Product:
    """What the user has said about one record. Its `name` identifies it in the model."""

    name: str
    source: str | None
    has_key: bool
    seed: int
    price: str | None
    path: str = ""
    row_path: str = ""
    """The path in the metadata file, which may be stale."""
    is_listed: bool = True
    is_deleted: bool = False
    edits: dict = field(default_factory=dict)
    id: int | None = None

    @property
    def key(self):
        return self.name if self.has_key else None

    @property
    def expected_metadata(self):
        values = {} if self.source == "loans" else {"name": self.name, "price": self.price}
        if self.key and self.source:
            values["sku"] = self.key
        return values | {name: str(value) for name, value in self.edits.items()}


class CollectionMachine(RuleBasedStateMachine):
    """The directory `shop` has a metadata file, `loans` has none, and `feed` is a URL manifest."""

    def __init__(self, directory, database_url, server):
        super().__init__()
        self.directory, self.server = directory, server
        self.collection = serupa.Collection(directory / "collection", database_url=database_url)
        self.products, self.numbers = [], count(100)
        self.pending_names = set()
        """The products that have changed since the last run."""
        self.is_loans_mounted = True

    def teardown(self):
        self.collection.close()

    def select_product(self, index, condition=lambda product: True):
        """Return a product without pending changes, or None."""
        products = [
            product
            for product in self.products
            if product.name not in self.pending_names
            and (self.is_loans_mounted or product.source != "loans")
            and condition(product)
        ]
        return products[index % len(products)] if products else None

    def select_record(self, index):
        return self.select_product(index, lambda item: item.is_listed and not item.is_deleted)

    def assign_path(self, product):
        number = next(self.numbers)
        if product.source == "feed":
            product.path = f"{self.server.url}/{product.seed}"
        else:  # File names repeat between directories.
            product.path = f"d{number}/{number % 2}.png"

    def write_file(self, product):
        if product.source != "feed":
            write_files(self.directory / product.source, {product.path: product.seed})

    def remove_file(self, product, path):
        if product.source != "feed":
            shutil.rmtree((self.directory / product.source / path).parent)

    def create_product(self, source, has_key, seed, price):
        product = Product(f"product {next(self.numbers)}x", source, has_key, seed, price)
        self.assign_path(product)
        product.row_path = product.path
        self.write_file(product)
        self.products.append(product)
        self.pending_names.add(product.name)

    @initialize()
    def create_sources(self):
        for seed in range(3):
            self.create_product("shop", seed > 0, 0, "11,90")
            self.create_product("feed", seed > 0, 0, "20,99")
            self.create_product("loans", False, 50, None)
        self.write_table("shop", self.products)
        self.write_table("feed", self.products)
        directories = [self.directory / "shop", self.directory / "loans"]
        shop_options = {"metadata": self.directory / "shop.csv", "key_column": "sku"}
        self.collection.index(directories[0], encoder="lbp", **shop_options)
        self.collection.index(directories[1], name="loans")
        self.collection.index(
            self.directory / "feed.csv", name="feed", key_column="sku", allow_private=True
        )
        self.pending_names.clear()

    def write_table(self, source, products):
        with (self.directory / f"{source}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["path", "sku", "name", "price"])
            writer.writerows(
                [product.row_path, product.key, product.name, product.price]
                for product in products
                if product.source == source and (product.is_listed or source == "shop")
            )

    # Changes to the sources

    @rule(
        source=st.sampled_from(["shop", "feed"]),
        has_key=st.booleans(),
        seed=SHARED_SEEDS,
        price=TEXT_PRICES,
    )
    def add_product(self, source, has_key, seed, price):
        # Without keys, the row that takes over an unshared URL is the same record.
        if source == "shop" or not self.has_pending_url(seed):
            self.create_product(source, has_key, seed, price)

    def has_pending_url(self, seed):
        return any(
            (product.source, product.seed) == ("feed", seed) and product.name in self.pending_names
            for product in self.products
        )

    @rule(index=INDICES)
    def toggle_listing(self, index):
        """Remove a product's file or its row in the manifest, or bring it back."""
        product = self.select_product(index, lambda item: item.source)
        if product is None or (product.source == "feed" and self.has_pending_url(product.seed)):
            return
        if product.is_listed:
            if sum(item.is_listed for item in self.products if item.source == product.source) < 3:
                return
            self.remove_file(product, product.path)
        else:
            self.write_file(product)
        product.is_listed = not product.is_listed
        self.pending_names.add(product.name)

    @rule(index=INDICES, seed=SHARED_SEEDS)
    def change_photograph(self, index, seed):
        """A product with a key gets another path as well."""
        product = self.select_product(
            index,
            lambda item: item.is_listed and (item.source == "shop" or (item.source and item.key)),
        )
        if product is None or any(map(self.has_pending_url, (seed, product.seed))):
            return
        product.seed = seed
        if product.key:
            self.remove_file(product, product.path)
            self.assign_path(product)
            product.row_path = product.path
        self.write_file(product)
        self.pending_names.add(product.name)

    @rule(
        index=INDICES, is_copy=st.booleans(), updates_row=st.booleans(), has_metadata=st.booleans()
    )
    def move_file(self, index, is_copy, updates_row, has_metadata):
        product = self.select_product(
            index, lambda item: item.is_listed and item.source in ("shop", "loans")
        )
        if product is None:
            return
        # Nothing tells apart identical files that are moved at once.
        self.synchronize(True, 0)
        root, old_path = self.directory / product.source, product.path
        self.assign_path(product)
        (root / product.path).parent.mkdir()
        (shutil.copyfile if is_copy else shutil.move)(root / old_path, root / product.path)
        self.remove_file(product, old_path)
        if updates_row:
            product.row_path = product.path
        self.synchronize(has_metadata or updates_row, 0)

    @rule(index=INDICES, price=TEXT_PRICES)
    def change_price(self, index, price):
        if product := self.select_product(
            index, lambda item: item.source in ("shop", "feed") and item.is_listed
        ):
            product.price = price
            self.pending_names.add(product.name)

    @precondition(lambda self: not self.pending_names)
    @rule()
    def toggle_mount(self):
        paths = [self.directory / "loans", self.directory / "unmounted"]
        old_path, new_path = paths if self.is_loans_mounted else reversed(paths)
        old_path.rename(new_path)
        self.is_loans_mounted = not self.is_loans_mounted

    @rule(has_metadata=st.booleans(), omitted_mask=INDICES)
    def synchronize(self, has_metadata, omitted_mask):
        """The metadata file omits some unchanged products, and the manifest's rows are rotated."""
        products = [
            product
            for index, product in enumerate(self.products)
            if product.name in self.pending_names or not omitted_mask >> index % 7 & 1
        ]
        shop_products = [product for product in products if product.source == "shop"]
        has_changes = any(product.name in self.pending_names for product in shop_products)
        start = omitted_mask % len(self.products)
        self.write_table("feed", self.products[start:] + self.products[:start])
        self.write_table("shop", shop_products)
        options = {}
        if shop_products and (has_metadata or has_changes):
            options["metadata"] = self.directory / "shop.csv"
        locations = [self.directory / name for name in ("shop", "feed.csv")]
        self.collection.index(locations, prune=True, **options)
        report = self.collection.index([*locations, self.directory / "loans"], prune=True)
        assert bool(report.withheld) != self.is_loans_mounted
        self.pending_names.clear()

    # Changes through the API

    @rule(index=INDICES, price=st.sampled_from([*PRICES, TYPED_PRICE]))
    def edit_record(self, index, price):
        if product := self.select_record(index):
            changes = {"note": f"for {product.name}", "price": price}
            self.collection.edit(product.id, metadata=changes)
            product.edits |= changes

    @rule(index=INDICES)
    def revert_record(self, index):
        if product := self.select_record(index):
            self.collection.revert(product.id)
            product.edits = {}

    @rule(index=INDICES)
    def toggle_deletion(self, index):
        product = self.select_product(index, lambda item: item.source and item.is_listed)
        if product:
            (self.collection.undelete if product.is_deleted else self.collection.remove)(product.id)
            product.is_deleted = not product.is_deleted

    @rule(number=st.integers(0, 1), seed=SHARED_SEEDS, price=TEXT_PRICES)
    def put_upload(self, number, seed, price):
        name = f"upload {number}"
        if not any(product.name == name for product in self.products):
            self.products.append(Product(name, None, True, seed, price, "upload"))
        [product] = (product for product in self.products if product.name == name)
        product.seed, product.price = seed, price
        record = self.collection.add(
            make_png(seed), key=name, metadata={"name": name, "price": price}
        )
        product.id = product.id or record.id

    @precondition(lambda self: not self.pending_names)
    @rule()
    def import_export(self):
        self.collection.export(path := self.directory / "export.csv")
        assert self.collection.index(metadata=path).changed == 0

    # Invariants

    @precondition(lambda self: not self.pending_names)
    @invariant()
    def check_records(self):
        records = {
            record.metadata.get("name", record.path): record for record in self.collection.images()
        }
        products = {
            product.path if product.source == "loans" else product.name: product
            for product in self.products
            if product.is_listed and not product.is_deleted
        }
        assert records.keys() == products.keys()
        expected_ids = set()
        for name, product in products.items():
            record = records[name]
            product.id = product.id or record.id
            assert (record.id, record.key, record.source) == (
                product.id,
                product.key,
                product.source,
            )
            assert record.path.partition("#")[0] == product.path
            assert record.metadata == product.expected_metadata
            digest = self.collection.media.get_image(record.id).digest
            assert digest == hashlib.sha256(make_png(product.seed)).digest()
            price = product.edits.get("price", product.price)
            if (
                value := TYPED_PRICE if price == TYPED_PRICE else PRICES.get(price)
            ) and value <= 20:
                expected_ids.add(record.id)
        assert {record.id for record in self.collection.images(where="price<=20")} == expected_ids


@pytest.mark.slow
def test_no_record_gets_the_data_of_another(request, database_url, tmp_path_factory):
    def create_machine():
        url = database_url and request.getfixturevalue("postgres").create_database()
        return CollectionMachine(tmp_path_factory.mktemp("machine"), url, server)

    with MockWebServer() as server:
        server.routes = {f"/{seed}": make_png(seed) for seed in range(3)}
        run_state_machine_as_test(
            create_machine,
            settings=settings(max_examples=12, stateful_step_count=30, phases=[Phase.generate]),
        )
