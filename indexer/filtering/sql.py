"""Translates predicates to SQL conditions on `images`, as a prefilter or a postfilter."""

import glob
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import sqlalchemy as sa

from serupa.indexer.catalog.records import URL_SCHEME_SEPARATOR
from serupa.indexer.catalog.schema import field_values, filter_postings, images
from serupa.indexer.filtering.parser import Predicate

_MAX_JOIN_COUNT = 4
"""PostgreSQL's planning time and memory grow steeply with the number of joins."""
_MAX_SELECTIVE_POSTINGS = 3000
"""A predicate with at most this many postings is selective."""

_TERM_JOIN_CONDITION = field_values.c.term_hash == filter_postings.c.term_hash

SqlConditions = list[sa.ColumnElement[bool]]


def build_postfilter(predicates: tuple[Predicate, ...]) -> SqlConditions:
    """Return conditions that check each image's own postings, which suits a few candidates."""
    return [_build_postfilter_condition(predicates)] if predicates else []


@lru_cache(64)
def _build_postfilter_condition(predicates: tuple[Predicate, ...]) -> sa.ColumnElement[bool]:
    """Evaluate all `predicates` in one correlated subquery."""

    def build_aggregate_condition(predicate: Predicate) -> sa.ColumnElement[bool]:
        is_match = sa.or_(
            filter_postings.c.term_hash.in_(predicate.term_hashes),
            *_build_range_conditions(predicate),
        )
        has_match = sa.func.coalesce(sa.func.max(sa.case((is_match, 1))), 0)
        return has_match == int(not predicate.negated)

    has_ranges = any(predicate.value_ranges for predicate in predicates)
    postings = (
        filter_postings.outerjoin(field_values, _TERM_JOIN_CONDITION)
        if has_ranges
        else filter_postings
    )
    conjunction = sa.and_(*map(build_aggregate_condition, predicates))
    subquery = sa.select(sa.case((conjunction, 1), else_=0)).select_from(postings)
    subquery = subquery.where(filter_postings.c.image_id == images.c.id).correlate(images)
    return subquery.scalar_subquery() == 1


def build_prefilter(predicates: tuple[Predicate, ...], connection: sa.Connection) -> SqlConditions:
    """Return conditions that start from the posting lists, which suits enumerating all matches."""
    positive = [predicate for predicate in predicates if not predicate.negated]
    driving: Sequence[Predicate] = positive[:_MAX_JOIN_COUNT]
    if len(driving) > 1:  # Each posting list would be read in full, so prefer a selective one.
        selective = (predicate for predicate in driving if _is_selective(predicate, connection))
        if first_selective := next(selective, None):
            driving = [first_selective]
    residual = tuple(predicate for predicate in predicates if predicate not in driving)
    conditions = (images.c.id.in_(_select_matching_ids(predicate)) for predicate in driving)
    return [*conditions, *build_postfilter(residual)]


def suppress_index(column: sa.Column[int]) -> sa.ColumnElement[int]:
    """Return `column + 0`, which prevents the query planner from using the column's index."""
    return column + 0


def build_name_condition(
    name: str, public_fields: frozenset[str] | None, dialect: sa.Dialect
) -> sa.ColumnElement[bool]:
    """Match `name` as a substring of the key or the path, in any letter case.

    With `public_fields`, a path that anonymous readers see only in part never matches, and keys
    match only if it contains "key".
    """
    path, key = images.c["path", "key"]
    matches_path = _build_substring_condition(path, name, dialect)
    # An exact key suppresses substring matches, so that 12 doesn't also return 112 and 120.
    exact_key_exists = sa.exists().where(images.alias().c.key == name)
    matches_key = (key == name) | (
        _build_substring_condition(key, name, dialect) & ~exact_key_exists
    )
    if public_fields is None:
        return matches_path | matches_key
    has_directory = path.contains("/") | path.contains("\\", autoescape=True)
    matches_path &= ~path.contains(URL_SCHEME_SEPARATOR) & ~(images.c.uploaded & has_directory)
    return matches_path | matches_key if "key" in public_fields else matches_path


def _build_substring_condition(
    column: sa.ColumnElement[str], text: str, dialect: sa.Dialect
) -> sa.ColumnElement[bool]:
    """Beyond ASCII, list each letter's cases: LIKE ignores them in SQLite and in the C locale."""
    if text.isascii():
        return column.icontains(text, autoescape=True)
    is_sqlite = dialect.name == "sqlite"

    def build_character_pattern(character: str) -> str:
        cases = {character.lower(), character.upper(), character.upper().lower()}
        cases.update(f"a{character.upper()}".lower()[1:])  # Greek has a final sigma.
        variants = {character, *(case for case in cases if len(case) == 1)}
        if len(variants) > 1:
            return f"[{''.join(sorted(variants))}]"
        return glob.escape(character) if is_sqlite else re.escape(character)

    # File names from macOS are decomposed.
    forms = {unicodedata.normalize(form, text) for form in ("NFC", "NFD")}
    patterns = ("".join(map(build_character_pattern, form)) for form in sorted(forms))
    if is_sqlite:
        # GLOB is slow, so skip the rows that are all ASCII.
        is_multibyte = sa.func.length(sa.cast(column, sa.LargeBinary)) > sa.func.length(column)
        return is_multibyte & sa.or_(
            *(column.bool_op("GLOB")(f"*{pattern}*") for pattern in patterns)
        )
    return sa.or_(*map(column.regexp_match, patterns))


def _is_selective(predicate: Predicate, connection: sa.Connection) -> bool:
    query = _select_matching_ids(predicate).offset(_MAX_SELECTIVE_POSTINGS).limit(1)
    return connection.scalar(query) is None


def _select_matching_ids(predicate: Predicate) -> sa.Select[int]:
    """Select the image id of each matching posting, ignoring `negated`."""
    query = sa.select(filter_postings.c.image_id).correlate(None)
    if not predicate.value_ranges:
        return query.where(filter_postings.c.term_hash.in_(predicate.term_hashes))
    term_conditions = (
        [field_values.c.term_hash.in_(predicate.term_hashes)] if predicate.term_hashes else []
    )
    return query.join(field_values, _TERM_JOIN_CONDITION).where(
        sa.or_(*term_conditions, *_build_range_conditions(predicate))
    )


def _build_range_conditions(predicate: Predicate) -> SqlConditions:
    return [
        (field_values.c.field_id == column.field_id)
        & field_values.c[column.name].between(low, high)
        for column, low, high in predicate.value_ranges
    ]
