"""Detects a metadata file whose rows would erase values, probably by accident."""

from collections import Counter, defaultdict
from collections.abc import Collection

from serupa.indexer.metadata.fields import ImageAttributes, normalize_field_name
from serupa.indexer.metadata.matcher import get_directory_label
from serupa.indexer.metadata.rows import MetadataTable
from serupa.indexer.sources.paths import get_source_prefix
from serupa.indexer.sync.plan import SyncPlan


def detect_metadata_loss(
    plan: SyncPlan, table: MetadataTable, prefixes: Collection[bytes]
) -> str | None:
    """Describe what `table` would erase in one of its sources, if that seems accidental."""
    erasures: dict[bytes, list[tuple[ImageAttributes, str]]] = defaultdict(list)
    for image, attributes in plan.list_value_changes():
        prefix = get_source_prefix(image.path)
        if prefix in prefixes and (name := _find_erased_field(image.attributes, attributes, table)):
            erasures[prefix].append((image.attributes, name))
    for prefix, erased_fields in erasures.items():
        erased_paths = {stored.path for stored, _ in erased_fields}
        annotated_count = sum(
            image.attributes.path in erased_paths
            or bool(image.attributes.metadata)
            or _has_explicit_label(image.attributes)
            for image in plan.images
            if image.is_live and get_source_prefix(image.path) == prefix
        )
        if 2 * len(erased_fields) > annotated_count:
            stored, name = erased_fields[0]
            return (
                f"would erase values of {len(erased_fields)} images, such as the {name} of "
                f"{stored.path}"
            )
        image_counts = Counter(
            name for stored, field_name in erased_fields for name in {field_name, *stored.metadata}
        )
        for name, image_count in image_counts.most_common():
            if normalize_field_name(name) not in table.normalized_column_names:
                return (
                    f"has no column {name!r}, and would erase that field from {image_count} images"
                )
    return None


def _has_explicit_label(attributes: ImageAttributes) -> bool:
    """Return whether the label comes from a metadata file, and not from the directory name."""
    return attributes.label not in (None, get_directory_label(attributes.path))


def _find_erased_field(
    stored: ImageAttributes, new: ImageAttributes, table: MetadataTable
) -> str | None:
    """Return the name of one field, or "label", that `stored` has and `new` lacks."""
    # Without a label column, the directory name replaces an explicit label.
    is_replaced = not table.has_labels and _has_explicit_label(stored) and stored.label != new.label
    if is_replaced or (stored.label and not new.label):
        return "label"
    # A field that has become a path column is indexed instead.
    new_names = set(map(normalize_field_name, (*new.metadata, *table.path_columns)))
    erased_names = (name for name in stored.metadata if normalize_field_name(name) not in new_names)
    return next(erased_names, None)
