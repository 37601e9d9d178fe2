"""Detects URLs that now all serve one placeholder, such as "Image not available"."""

from collections import defaultdict
from dataclasses import replace

from serupa.indexer.sources.paths import format_path, get_source_prefix
from serupa.indexer.sync.diff import SourceDiff
from serupa.indexer.sync.plan import Action, Assignment, SyncPlan
from serupa.indexer.sync.source_resolution import PRUNE_OPTION, is_url_manifest
from serupa.messages import Message

_MAX_NAMED_URLS = 5


def drop_placeholder_changes(plan: SyncPlan, diff: SourceDiff) -> tuple[SyncPlan, list[Message]]:
    """Return `plan` without the changes of images to a placeholder, and the reasons.

    A placeholder is a content that replaces different images at several URLs, or that replaces
    one while several other URLs already have it.
    """
    sources = diff.listing.sources
    prefixes = {prefix for prefix, source in sources.items() if is_url_manifest(source.config)}
    changes_by_digest: dict[bytes, list[Assignment]] = defaultdict(list)
    # Without a key, a new query such as `?v=2` makes a removal and an addition.
    removals = {_strip_query(image.path): image for image in plan.removals}
    for assignment in plan.assignments if prefixes else ():
        if assignment.image is None:
            assignment = assignment._replace(image=removals.get(_strip_query(assignment.path)))
        is_change = assignment.action in (Action.CHANGE, Action.REPLACE)
        if is_change and assignment.digest and get_source_prefix(assignment.path) in prefixes:
            changes_by_digest[assignment.digest].append(assignment)
    urls_by_stored_digest = defaultdict(set)
    for path, record in diff.file_records.items() if changes_by_digest else ():
        if record.digest in changes_by_digest and record.is_indexed and not diff.is_missing(path):
            urls_by_stored_digest[record.digest].add(sources.get_canonical_path(path))

    blocked_changes, reasons = list[Assignment](), []
    for digest, changes in changes_by_digest.items():
        # A row that now names a URL with a known content was changed on purpose.
        known_urls = urls_by_stored_digest[digest]
        changes = [c for c in changes if sources.get_canonical_path(c.path) not in known_urls]
        urls = list(dict.fromkeys(sources.get_canonical_path(change.path) for change in changes))
        old_digests = {change.image.digest for change in changes if change.image}
        has_modification = any(change.action is Action.CHANGE for change in changes)
        if min(len(urls), len(old_digests)) > 1 or (has_modification and len(known_urls) > 1):
            blocked_changes += changes
            reasons.append(_describe_placeholder(urls))
    blocked_paths = {change.path for change in blocked_changes}
    kept_ids = {change.image.id for change in blocked_changes if change.image}
    assignments = [item for item in plan.assignments if item.path not in blocked_paths]
    allowed_removals = [image for image in plan.removals if image.id not in kept_ids]
    return replace(plan, assignments=assignments, removals=allowed_removals), reasons


def _strip_query(path: bytes) -> bytes:
    url, _, fragment = path.partition(b"#")
    return url.partition(b"?")[0] + b"#" + fragment


def _describe_placeholder(urls: list[bytes]) -> Message:
    names = ", ".join(map(format_path, urls[:_MAX_NAMED_URLS]))
    remainder = f" and {len(urls) - _MAX_NAMED_URLS} more" if len(urls) > _MAX_NAMED_URLS else ""
    return Message(
        t"{len(urls)} of the URLs ({names}{remainder}) now serve an image that several URLs share, "
        t"probably a placeholder, so their images were kept; to accept it, run again with "
        t"{PRUNE_OPTION}."
    )
