"""The plan of one synchronization: an immutable description of every change."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from serupa.indexer.catalog.records import FileRecord
from serupa.indexer.metadata.fields import ImageAttributes
from serupa.indexer.metadata.source_metadata import SourceMetadata
from serupa.indexer.sources.paths import format_path
from serupa.indexer.sources.source import FileVersion
from serupa.indexer.sync.identity import KnownImage
from serupa.messages import Message, join_messages


class Action(StrEnum):
    """What a run does to an image. A dry run prints these values."""

    ADD = "add"
    RESTORE = "restore"
    """The image's tombstone is replaced by an image with the same id."""
    MOVE = "move"
    CHANGE = "change"
    """The file has another content."""
    REPLACE = "replace"
    """The image's key has passed to a file with another path and another content."""
    EXCLUDE = "exclude"
    """The file is that of a deleted image, or a copy of it."""
    UPDATE = "update"
    """Only the label, the fields or the key change."""
    REMOVE = "remove"


class Assignment(NamedTuple):
    """Gives a file to `image`, or to a new image if that is None."""

    path: bytes
    version: FileVersion
    digest: bytes | None
    """None until the file is read, if planning didn't need to read it."""
    attributes: ImageAttributes
    image: KnownImage | None
    merged_image_id: int | None = None
    """The keyless image that the file has now. It is merged into `image`, with its edits."""

    @property
    def action(self) -> Action:
        image = self.image
        if image is None:
            return Action.ADD
        if not image.is_live:
            return Action.EXCLUDE if image.is_deleted else Action.RESTORE
        if image.path == self.path:
            return Action.CHANGE
        return Action.MOVE if image.digest == self.digest else Action.REPLACE


class AttributeUpdate(NamedTuple):
    """New attributes for an image or a tombstone."""

    image: KnownImage
    attributes: ImageAttributes

    @property
    def changes_values(self) -> bool:
        """Whether a live image gets another label, key or field value."""
        old, new = self.image.attributes, self.attributes
        return self.image.is_live and (old.label, old.metadata, old.key) != (
            new.label,
            new.metadata,
            new.key,
        )


class PlannedChange(NamedTuple):
    """One line of a dry run."""

    action: str
    """`add`, `restore`, `move`, `change`, `replace`, `exclude`, `update` or `remove`."""
    id: int | None
    """None for a new image."""
    path: str
    old_path: str | None = None
    """The image's present path, if that changes."""


@dataclass
class SyncCounts:
    added: int = 0
    changed: int = 0
    """The images whose pixels, label or fields changed."""
    moved: int = 0
    removed: int = 0
    metadata_updated_count: int = 0
    """Those of `changed` whose label or fields changed."""
    blocked_reason: Message | None = None
    """Why changes were blocked, or a source could not be read."""

    def add_metadata_updates(self, image_count: int) -> None:
        self.changed += image_count
        self.metadata_updated_count += image_count

    def add_later_pass(self, later: SyncCounts) -> None:
        """Add the counts of a pass over the same input, which has decided anew what to block."""
        self.added += later.added
        self.changed += later.changed
        self.moved += later.moved
        self.removed += later.removed
        self.metadata_updated_count += later.metadata_updated_count
        self.blocked_reason = later.blocked_reason

    def add_blocked_reason(self, reason: Message) -> None:
        previous = self.blocked_reason
        self.blocked_reason = join_messages(" ", [previous, reason]) if previous else reason


@dataclass(frozen=True)
class SyncPlan:
    """The changes that bring the catalog up to date."""

    assignments: Sequence[Assignment]
    updates: Sequence[AttributeUpdate]
    """The changes that a new table makes. Each image stays at its path, until an assignment."""
    removals: Sequence[KnownImage]
    """The images whose file is missing, or now belongs to another image."""
    version_updates: Sequence[FileRecord]
    """The new records of the files whose bytes are unchanged."""
    excluded_copies: Sequence[FileRecord]
    """The records of new copies of deleted images."""
    obsolete_paths: Sequence[bytes]
    """The missing files that have a record but no image."""
    new_metadata: Mapping[bytes, SourceMetadata]
    """By prefix, for the sources that get a new table."""
    images: Sequence[KnownImage]
    """All that the run may affect, which includes every image that a new table applies to."""
    without_row_count: int
    """The images that keep their values, because a new table has no row for them."""
    deferred_file_count: int
    blocked_reasons: Sequence[Message]
    """Why changes were left out of this plan."""

    def list_value_changes(self) -> list[AttributeUpdate]:
        """Return the updates that give a retained image another label, key or field value."""
        removed_ids = {image.id for image in self.removals}
        return [
            update
            for update in self.updates
            if update.changes_values and update.image.id not in removed_ids
        ]

    def count_changes(self, skipped_paths: Collection[bytes]) -> SyncCounts:
        """Count the changes, except for the assignments of `skipped_paths`."""
        updated_ids = {update.image.id for update in self.list_value_changes()}
        counts = SyncCounts(removed=len(self.removals), metadata_updated_count=len(updated_ids))
        for assignment in self.assignments:
            if assignment.path not in skipped_paths:
                action = assignment.action
                counts.added += action in (Action.ADD, Action.RESTORE)
                counts.moved += action is Action.MOVE
                if assignment.image and action in (Action.CHANGE, Action.REPLACE):
                    updated_ids.add(assignment.image.id)
        counts.changed = len(updated_ids)
        for reason in self.blocked_reasons:
            counts.add_blocked_reason(reason)
        return counts

    def list_changes(self, skipped_paths: Collection[bytes]) -> list[PlannedChange]:
        """Describe the changes, except for the assignments of `skipped_paths`."""

        def describe(action: Action, image: KnownImage | None, path: bytes) -> PlannedChange:
            old_path = format_path(image.path) if image and image.path != path else None
            return PlannedChange(
                action.value, image.id if image else None, format_path(path), old_path
            )

        return [
            *(
                describe(assignment.action, assignment.image, assignment.path)
                for assignment in self.assignments
                if assignment.path not in skipped_paths
            ),
            *(
                PlannedChange(
                    Action.EXCLUDE.value, record.deleted_id, format_path(record.qualified_path)
                )
                for record in self.excluded_copies
            ),
            *(describe(Action.UPDATE, image, image.path) for image, _ in self.list_value_changes()),
            *(describe(Action.REMOVE, image, image.path) for image in self.removals),
        ]
