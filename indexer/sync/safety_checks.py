"""Detects changes that are probably accidental, such as a wrong path or an unmounted share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from serupa.errors import SerupaError
from serupa.indexer.catalog.backend import DatabaseBackend
from serupa.indexer.sources.locations import create_source
from serupa.indexer.sources.paths import (
    collect_parent_paths,
    format_path,
    get_source_prefix,
    has_image_extension,
    iter_parent_paths,
)
from serupa.indexer.sources.source import SourceConfig
from serupa.indexer.sync.diff import SourceDiff
from serupa.indexer.sync.discovery import SyncInput
from serupa.indexer.sync.identity import KnownImage
from serupa.indexer.sync.metadata_loss import detect_metadata_loss
from serupa.indexer.sync.placeholders import drop_placeholder_changes
from serupa.indexer.sync.plan import Action, Assignment, SyncPlan
from serupa.indexer.sync.source_resolution import (
    PRUNE_OPTION,
    is_url_manifest,
    make_source_mismatch_error,
)
from serupa.messages import Message

_MAX_NAMED_PATHS = 5


class SourceVerdict(NamedTuple):
    """The result of the safety checks on one source."""

    can_modify: bool = True
    affects_majority: bool = False
    """If so, no image of the source is removed."""
    unavailable_paths: frozenset[bytes] = frozenset()
    """No image at or below these is removed."""


@dataclass(frozen=True)
class CheckedPlan:
    """A plan without its blocked changes."""

    plan: SyncPlan
    verdicts: Mapping[bytes, SourceVerdict]
    """By source prefix."""
    prune: bool

    def can_remove(self, path: bytes) -> bool:
        verdict = self.verdicts.get(get_source_prefix(path), SourceVerdict())
        return not verdict.affects_majority and not (
            verdict.unavailable_paths
            and verdict.unavailable_paths & {path, *iter_parent_paths(path)}
        )


@dataclass
class _SourceChanges:
    """The planned changes to one source's images, as the checks count them."""

    missing: list[KnownImage] = field(default_factory=list)
    has_replacements: bool = False
    """Whether the key of any of `missing` passes to a new file."""
    modified: list[KnownImage] = field(default_factory=list)
    unreadable_count: int = 0
    moved_count: int = 0
    has_new_images: bool = False


def check_plan(
    plan: SyncPlan,
    sync_input: SyncInput,
    diff: SourceDiff,
    prune: bool,
    backend: DatabaseBackend,
    compute_plan: Callable[[Collection[bytes]], SyncPlan],
) -> CheckedPlan:
    """Leave out what looks accidental, unless `prune`. Raise if a location has other images.

    `compute_plan` returns the plan without the new tables of the sources with the given prefixes.
    """
    reasons = [
        Message(t"{error_message} Its images were kept.")
        for error_message in sync_input.unavailable_sources.values()
    ]
    if not prune:
        plan, placeholder_reasons = drop_placeholder_changes(plan, diff)
        reasons += placeholder_reasons
    verdicts = dict.fromkeys(sync_input.available_prefixes, SourceVerdict())
    for prefix, changes in _group_changes(plan, diff).items():
        if not (
            changes.missing or changes.modified or changes.moved_count or changes.unreadable_count
        ):
            continue
        image_ids = [
            record.image_id
            for path, record in diff.file_records.items()
            if record.image_id and get_source_prefix(path) == prefix
        ]
        stored_source, config = (
            sync_input.stored_sources[prefix],
            diff.listing.sources[prefix].config,
        )
        _raise_if_source_mismatch(
            changes, config, stored_source.config, len(image_ids), prune, backend
        )
        if not prune:
            is_only_source = (
                len(sync_input.stored_sources.keys() | diff.listing.sources.keys()) == 1
            )
            verdicts[prefix], source_reasons = _check_mass_deletion(
                changes,
                image_ids,
                diff,
                stored_source.blocked_up_to_image_id,
                "the collection" if is_only_source else config.name,
            )
            reasons += source_reasons

    checked_plan = _drop_blocked_changes(CheckedPlan(plan, verdicts, prune), diff)
    rejected_prefixes = {prefix for prefix, verdict in verdicts.items() if not verdict.can_modify}
    for table, prefixes, replaces_stored in sync_input.metadata_inputs:
        if prune or replaces_stored or prefixes & rejected_prefixes:
            continue
        if loss := detect_metadata_loss(checked_plan.plan, table, prefixes):
            rejected_prefixes |= prefixes
            reasons.append(
                Message(
                    t"{table.name} {loss}, so it was not applied; a row replaces all values of its "
                    t"image, so pass complete rows, or run again with {PRUNE_OPTION}."
                )
            )
    if rejected_prefixes & plan.new_metadata.keys():
        plan, _ = drop_placeholder_changes(compute_plan(rejected_prefixes), diff)
        checked_plan = _drop_blocked_changes(CheckedPlan(plan, verdicts, prune), diff)
    reasons += checked_plan.plan.blocked_reasons
    return replace(checked_plan, plan=replace(checked_plan.plan, blocked_reasons=reasons))


def _drop_blocked_changes(checked_plan: CheckedPlan, diff: SourceDiff) -> CheckedPlan:
    plan, verdicts = checked_plan.plan, checked_plan.verdicts

    def is_allowed(assignment: Assignment) -> bool:
        if (image := assignment.image) is None:
            return True
        if assignment.action is Action.CHANGE and assignment.digest:
            return verdicts.get(get_source_prefix(image.path), SourceVerdict()).can_modify
        return not _reassigns_missing_image(assignment, diff) or checked_plan.can_remove(image.path)

    allowed_plan = replace(
        plan,
        assignments=list(filter(is_allowed, plan.assignments)),
        removals=[
            image
            for image in plan.removals
            if image.is_present or checked_plan.can_remove(image.path)
        ],
    )
    return replace(checked_plan, plan=allowed_plan)


def _reassigns_missing_image(assignment: Assignment, diff: SourceDiff) -> bool:
    """Return whether `assignment` is wrong if its image's file is only temporarily missing."""
    image = assignment.image
    if image is None or not image.is_live or image.is_present:
        return False
    if assignment.action is Action.MOVE:  # A copy in another source may be a backup.
        is_same_source = get_source_prefix(image.path) == get_source_prefix(assignment.path)
        return assignment.merged_image_id is not None and not is_same_source
    record = diff.file_records.get(assignment.path)
    return not (record and record.is_indexed)


def _group_changes(plan: SyncPlan, diff: SourceDiff) -> dict[bytes, _SourceChanges]:
    changes_by_prefix: dict[bytes, _SourceChanges] = defaultdict(_SourceChanges)
    for image in plan.removals:
        changes = changes_by_prefix[get_source_prefix(image.path)]
        (changes.modified if image.is_present else changes.missing).append(image)
    for assignment in plan.assignments:
        prefix = get_source_prefix(assignment.path)
        if assignment.image is None or not assignment.image.is_live:
            changes_by_prefix[prefix].has_new_images |= has_image_extension(assignment.path)
            continue
        old_prefix = get_source_prefix(assignment.image.path)
        changes = changes_by_prefix[old_prefix]
        if _reassigns_missing_image(assignment, diff):
            changes.missing.append(assignment.image)
            changes.has_replacements |= assignment.action is Action.REPLACE
        elif assignment.action is Action.CHANGE and assignment.digest:
            changes.modified.append(assignment.image)
        else:
            changes.unreadable_count += assignment.action is Action.CHANGE
            changes.moved_count += assignment.action is Action.MOVE and prefix == old_prefix
    return changes_by_prefix


def _raise_if_source_mismatch(
    changes: _SourceChanges,
    new_config: SourceConfig,
    stored_config: SourceConfig,
    image_count: int,
    prune: bool,
    backend: DatabaseBackend,
) -> None:
    """Raise if `new_config` seems not to hold the `image_count` images of `stored_config`."""

    def make_error(difference: str, *, suggest_prune: bool) -> SerupaError:
        return make_source_mismatch_error(
            new_config, stored_config, difference, image_count, backend, suggest_prune
        )

    missing_count = len(changes.missing)
    if stored_config.location == new_config.location:
        # A container mounts every directory at the same path, so equal locations prove nothing.
        is_all_missing = missing_count == image_count and not changes.has_replacements
        if is_all_missing and changes.has_new_images and not prune:
            raise make_error("has none", suggest_prune=True)
        return
    missing_count += len(changes.modified) + changes.unreadable_count
    if missing_count == image_count:
        raise make_error("has none", suggest_prune=False)
    if prune:
        return
    old_location_has_files = create_source(stored_config).has_files()
    if 2 * missing_count > image_count or (missing_count and old_location_has_files):
        raise make_error(f"lacks {missing_count}", suggest_prune=True)
    moved_count = changes.moved_count
    if 2 * moved_count > image_count and old_location_has_files:
        raise make_error(f"would change the paths and labels of {moved_count}", suggest_prune=True)


def _check_mass_deletion(
    changes: _SourceChanges,
    image_ids: Sequence[int],
    diff: SourceDiff,
    blocked_up_to_image_id: int | None,
    source_name: str,
) -> tuple[SourceVerdict, list[Message]]:
    """Block changes to most of a source's images, and removals that suggest an unmounted share."""
    causes = _detect_unavailable_paths(changes.missing, diff)
    missing, withheld_counts = [], Counter[bytes]()
    for image in changes.missing:
        ancestors = (image.path, *iter_parent_paths(image.path))
        if (path := next((path for path in reversed(ancestors) if path in causes), None)) is None:
            missing.append(image)
        else:
            withheld_counts[path] += 1

    def describe_blocked_removal(count: int, cause: str) -> Message:
        return Message(
            t"{count} of the images are missing, but {cause}, so they were kept; if they were "
            t"deleted intentionally, run again with {PRUNE_OPTION}."
        )

    reasons = []
    if withheld_counts:
        named_causes = [causes[path] for path in withheld_counts][:_MAX_NAMED_PATHS]
        reasons.append(
            describe_blocked_removal(withheld_counts.total(), " and ".join(named_causes))
        )
    affected_ids = [image.id for image in (*changes.modified, *missing)]
    affects_majority = _is_majority(affected_ids, image_ids, blocked_up_to_image_id)
    if affects_majority and changes.modified:
        # Another directory at the same path may have the same file names with different contents.
        reasons.append(
            Message(
                t"{len(affected_ids)} of the images are modified or missing, which is more than "
                t"half of {source_name}, so none was updated; if that is intended, run again with "
                t"{PRUNE_OPTION}."
            )
        )
    elif affects_majority:
        reasons.append(
            describe_blocked_removal(len(missing), f"that is more than half of {source_name}")
        )
    can_modify = not (affects_majority and changes.modified)
    return SourceVerdict(can_modify, affects_majority, frozenset(causes)), reasons


def _is_majority(
    affected_ids: Sequence[int], image_ids: Sequence[int], blocked_up_to_image_id: int | None
) -> bool:
    """Return whether most of all images are affected, or most of those before a blocked run.

    Without the second test, the images that a blocked run adds would let the next run pass.
    """

    def count_images(ids: Iterable[int], max_id: float) -> int:
        return sum(image_id <= max_id for image_id in ids)

    return any(
        2 * count_images(affected_ids, max_id) > count_images(image_ids, max_id)
        for max_id in {inf, blocked_up_to_image_id or inf}
    )


def _detect_unavailable_paths(missing: Sequence[KnownImage], diff: SourceDiff) -> dict[bytes, str]:
    """Return each path at or above a missing file that seems to be only temporarily unavailable."""
    if not missing:
        return {}
    scan, records = diff.listing, diff.file_records
    nonempty_directories = collect_parent_paths(
        path
        for path in scan.files
        if has_image_extension(path) or (path in records and records[path].is_indexed)
    )
    missing_paths = {image.path for image in missing}
    causes = {}
    for path in missing_paths | collect_parent_paths(missing_paths):
        name = format_path(scan.sources[path].config.location if path in scan.sources else path)
        if path in scan.unavailable_paths or path in scan.dangling_symlinks:
            causes[path] = f"{name} is unavailable"
        elif path in scan.directories and path not in nonempty_directories:
            causes[path] = f"{name} is unexpectedly empty"
    # Any missing URL may belong to a member of a IIIF collection that could not be read.
    for path in scan.unavailable_paths:
        if is_url_manifest(scan.sources[prefix := get_source_prefix(path)].config):
            causes.setdefault(prefix, f"{format_path(path)} is unavailable")
    return causes
