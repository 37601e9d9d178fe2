"""Pins the names and values that catalogs and model files store."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import onnx
import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

import serupa
from serupa.indexer.catalog import schema
from serupa.indexer.catalog.records import FileState, Modality, RemovalReason, SpaceStage
from serupa.indexer.filtering import terms
from serupa.indexer.filtering.field_types import TermStatus
from serupa.indexer.metadata.fields import NumericString
from serupa.indexer.sources.source import SourceType
from serupa.models.encoders import model
from serupa.models.pretrained import PRETRAINED_ENCODERS
from serupa.models.pretrained.cache import ensure_model_exported

MODEL_CONFIG_JSON = {
    "format": 2,
    "kind": "dpml",
    "input_size": 224,
    "preprocessing": "fit-1",
    "frame": {"side": 256, "keeps_proportions": True, "resample": 3},
    "features": ["lbp-grid-1", "sift-pooled-1"],
    "dimension": 512,
    "metric": "braycurtis",
    "classes": ["kawung", "parang"],
    "source": "owner/name@revision",
    "training": {
        "recipe": "paper",
        "epochs": 2,
        "seed": 7,
        "holdout": 0.25,
        "parts": ["prior"],
        "images": ["0123456789abcdef"],
    },
    "takes_words": True,
}
"""Every key has a value other than its default, since an unknown key is silently ignored."""


def split_statements(statements):
    return [line.rstrip() for statement in statements for line in statement.strip().splitlines()]


def test_sqlite_schema_matches_snapshot(tmp_path, assert_snapshot):
    with serupa.Collection(tmp_path) as collection:
        collection.create(encoder="lbp")
    with closing(sqlite3.connect(tmp_path / "catalog.sqlite")) as connection:
        query = "SELECT sql FROM sqlite_schema WHERE sql IS NOT NULL ORDER BY tbl_name, name"
        statements = [sql for (sql,) in connection.execute(query)]
    assert_snapshot("schema-sqlite.sql", split_statements(statements))


def test_postgresql_schema_matches_snapshot(assert_snapshot):
    statements = []
    for table in schema.catalog_metadata.sorted_tables:
        statements.append(sa.schema.CreateTable(table))
        statements += map(sa.schema.CreateIndex, sorted(table.indexes, key=lambda ix: ix.name))
    compiled = (str(statement.compile(dialect=postgresql.dialect())) for statement in statements)
    assert_snapshot("schema-postgresql.sql", split_statements(compiled))


def test_stored_constants_match_snapshot(assert_snapshot):
    constants = {
        "files.state": list(FileState),
        "former_images.cause": list(RemovalReason),
        "graphs.takes": list(Modality),
        "sources.kind": list(SourceType),
        "spaces.stage": list(SpaceStage),
        "tags.tag": [
            terms.HAS_LABEL_TERM_HASH,
            terms.hash_label_term("parang"),
            terms.hash_directory_term("shop/parang"),
            terms.compute_field_id("Colour"),
            terms.hash_value_term("Colour", "red"),
            terms.hash_value_term("Weight", NumericString("1.125")),
        ],
        "terms.status": list(TermStatus),
        "ONNX inputs": [model.PIXELS_INPUT, model.FEATURES_INPUT, model.TOKENS_INPUT],
        "ONNX outputs": [model.VECTOR_OUTPUT, model.SCORES_OUTPUT],
        "ONNX metadata": [model.MODEL_CONFIG_KEY, model.TOKENIZER_KEY],
        "text model file": [model.get_text_model_path(Path("model.onnx")).name],
    }
    lines = (f"{name}: {json.dumps(values)}" for name, values in constants.items())
    assert_snapshot("stored-constants.txt", lines)


def test_model_config_round_trips_every_stored_key():
    config = model.parse_model_config(json.dumps(MODEL_CONFIG_JSON))
    assert json.loads(config.model_dump_json()) == MODEL_CONFIG_JSON


@pytest.mark.pretrained
def test_pretrained_initializer_names_match_snapshot(assert_snapshot):
    """A renamed module attribute changes a model's fingerprint, and needs a new export version."""
    lines = []
    for encoder_name in PRETRAINED_ENCODERS:
        image_path = ensure_model_exported(encoder_name)
        for path in filter(Path.exists, (image_path, model.get_text_model_path(image_path))):
            initializers = onnx.load(path).graph.initializer
            # The exporter numbers the constants that it generates, such as val_12.
            names = {re.sub(r"_\d+", "_N", initializer.name) for initializer in initializers}
            lines += [f"{path.name}: {name}" for name in sorted(names)]
    assert_snapshot("initializers.txt", lines)
