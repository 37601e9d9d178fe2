"""Chooses the URL of a IIIF canvas's image, at a size that its Image API service supports."""

import json
import re
from collections.abc import Iterator
from math import inf, sqrt
from typing import Any

type Resource = dict[str, Any]

_MIN_EDGE = 1200
"""The shorter edge to request. Nothing in Serupa but `duplicates` decodes an image larger."""
_MAX_EDGE = 4096
_MAX_NESTING_DEPTH = 4
_PIXEL_REGION = re.compile(r"[0-9]+,[0-9]+,([1-9][0-9]{0,8}),([1-9][0-9]{0,8})")


def to_list(value: Any) -> list[Any]:
    """In JSON-LD, a single value stands for a list of one."""
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def list_resources(parent: Resource, *names: str) -> list[Resource]:
    """Return the resources in the properties `names`. A string refers to one by its id."""
    items = (item for name in names for item in to_list(parent.get(name)))
    return [item if isinstance(item, dict) else {"id": item} for item in items]


def get_id(resource: Resource) -> str:
    return str(resource.get("id") or resource.get("@id") or "")


def get_type(resource: Resource) -> str:
    """Return the type without version 2's prefix, as in `sc:Manifest`."""
    types = to_list(resource.get("type") or resource.get("@type"))
    return str(types[0]).rpartition(":")[2] if types else ""


def build_image_url(canvas: Resource) -> str | None:
    """Return the URL of the first image that is painted on `canvas`, if there is one."""
    pages = list_resources(canvas, "items")
    annotations = [annotation for page in pages for annotation in list_resources(page, "items")]
    for annotation in (*annotations, *list_resources(canvas, "images")):
        for image in _iter_images(list_resources(annotation, "body", "resource")):
            urls = (_build_service_url(s, image, canvas) for s in list_resources(image, "service"))
            if url := next(filter(None, urls), get_id(image)):
                return url
    return None


def _iter_images(bodies: list[Resource], depth: int = 0) -> Iterator[Resource]:
    """Yield the images among `bodies`, and those within a Choice or a SpecificResource."""
    for body in bodies if depth < _MAX_NESTING_DEPTH else ():
        if children := list_resources(body, "default", "items", "item", "source", "full"):
            for image in _iter_images(children, depth + 1):
                yield {"selector": body.get("selector")} | image
        elif get_type(body).lower() in ("image", "stillimage", ""):
            yield body


def _build_service_url(service: Resource, image: Resource, canvas: Resource) -> str | None:
    """Return None unless `service` is an Image API service that is better than the image's id."""
    description = json.dumps([service.get(name) for name in ("@context", "profile")])
    version = re.search(
        r"(?:ImageService|/image/|/image-api/)(\d?)", get_type(service) + description
    )
    if not (version and get_id(service)):
        return None
    selectors = list_resources(image, "selector")
    region = next((str(item["region"]) for item in selectors if item.get("region")), "full")
    width = _choose_width(service, _find_source_size(service, image, canvas, region))
    height: int | str = ""
    if "level0" in description:  # Such a service has only its listed sizes.
        sizes = sorted(filter(None, map(_get_size, list_resources(service, "sizes"))))
        if not (size := next((size for size in sizes if width and size[0] >= width), None)):
            return None
        width, height = size[0], size[1] if version[1] == "3" else ""
    elif not (width or any(map(_get_size, (service, image, canvas)))):
        return None
    size_parameter = f"{width},{height}" if width else "max" if version[1] == "3" else "full"
    quality = "native" if version[1] in ("", "1") else "default"
    base_url = get_id(service).removesuffix("/info.json").rstrip("/")
    return f"{base_url}/{region}/{size_parameter}/0/{quality}.jpg"


def _find_source_size(
    service: Resource, image: Resource, canvas: Resource, region: str
) -> tuple[int, int] | None:
    """Return the size in pixels that the service has of `region`."""
    if match := _PIXEL_REGION.fullmatch(region):
        return int(match[1]), int(match[2])
    image_size, canvas_size = _get_size(image), _get_size(canvas)
    # A canvas may have twice its image's size. An even smaller image is only a derivative.
    if region != "full" or (image_size and canvas_size and 2 * image_size[0] < canvas_size[0]):
        image_size = None
    return (_get_size(service) if region == "full" else None) or image_size or canvas_size


def _choose_width(service: Resource, source_size: tuple[int, int] | None) -> int | None:
    """Return the width to request, or None for the full size. A server may refuse to upscale."""
    if source_size is None:
        return None
    width, height = source_size
    limits = dict.fromkeys(("maxWidth", "maxHeight", "maxArea"), inf)
    for description in (service, *list_resources(service, "profile")):
        limits |= {name: value for name in limits if (value := _get_integer(description, name))}
    max_height = limits["maxWidth"] if limits["maxHeight"] == inf else limits["maxHeight"]
    scale = min(
        1,
        _MIN_EDGE / min(width, height),
        _MAX_EDGE / max(width, height),
        limits["maxWidth"] / width,
        max_height / height,
        sqrt(limits["maxArea"] / (width * height)),
    )
    return max(1, int(width * scale + 1e-6)) if scale < 1 else None


def _get_size(resource: Resource) -> tuple[int, int] | None:
    width, height = _get_integer(resource, "width"), _get_integer(resource, "height")
    return (width, height) if width and height else None


def _get_integer(resource: Resource, name: str) -> int | None:
    """Return a positive integer, which some manifests have as a string."""
    match = re.fullmatch(r"([0-9]{1,15})(\.0)?", str(resource.get(name)))
    return int(match[1]) if match else None
