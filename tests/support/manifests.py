"""Helpers for indexing URL manifests against a `MockWebServer`."""

from tests.support.collections import index_images


def make_url_rows(count):
    return [f"@/{number}" for number in range(count)]


def make_route(status, body=b"", **headers):
    return lambda request: request.send_reply(status, body, **headers)


def index_private_urls(collection, manifest, **options):
    return index_images(collection, manifest, allow_private=True, **options)


def get_records_by_url_path(collection, server):
    return {record.path.removeprefix(server.url): record for record in collection.images()}
