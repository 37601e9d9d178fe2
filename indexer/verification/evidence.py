"""The measurements that verify a match between two images, and their acceptance thresholds."""

from dataclasses import dataclass

from serupa.indexer.catalog.records import ImageRecord

_MIN_POINTS = 18
_MIN_MIDDLE = 0.3
_MIN_CLOSENESS = 0.33
_MIN_COLOUR = 0.55
_MIN_SHARED_FRACTION = 0.15
"""The minimum of `extent * agreement`, which rejects images that share only a logo."""
_MIN_WHOLE_AGREEMENT = 0.9
_FULL_COVERAGE, _FULL_DISTINCTNESS = 0.45, 0.25
"""A lower `coverage` or `distinctness` reduces the strength steeply."""

Polygon = list[tuple[int, int]]
"""Vertices as (x, y), in pixels of the original after its EXIF orientation is applied."""


@dataclass(frozen=True)
class Evidence:
    """The measurements of a match. All except `points` are fractions from 0 to 1."""

    points: int
    """The number of RANSAC homography inliers among at most 150 tracked corners."""
    extent: float
    """The area of the overlap, as a fraction of the smaller of the two aligned images."""
    agreement: float
    """The fraction of textured pixels in the overlap that match by normalized cross-correlation."""
    middle: float
    """`agreement` in the center of the overlap, which excludes a shared frame or ruler."""
    solidity: float
    """`agreement` within the convex hull of the matching regions."""
    closeness: float
    """The fraction of matching pixels with a very high correlation. Low for a redrawn motif."""
    colour: float
    """The fraction of correlated pixels that have the same chroma."""
    coverage: float = 1.0
    """`extent` times the object's `agreement`, after optical flow has corrected its curvature."""
    distinctness: float = 1.0
    """`agreement` where this image differs from the most similar other candidate, if any."""

    @property
    def strength(self) -> float:
        """The combined score, up to 150. It is 0 if any measurement is below its threshold."""
        meets_thresholds = (
            self.points >= _MIN_POINTS
            and self.extent * self.agreement >= _MIN_SHARED_FRACTION
            and self.middle >= _MIN_MIDDLE
            and self.closeness >= _MIN_CLOSENESS
            and self.colour >= _MIN_COLOUR
        )
        # An occlusion, such as a hand, lowers only `middle`, so that has a smaller exponent.
        quality = self.solidity * self.closeness * self.colour * self.middle**0.25
        # The better the query agrees overall, the less a disagreement can be due to blur or glare.
        full_distinctness = max(_FULL_DISTINCTNESS, self.coverage**2)
        variant_ratio = min(
            1, self.coverage / _FULL_COVERAGE, self.distinctness / full_distinctness
        )
        return float(meets_thresholds * self.points * quality * variant_ratio**4)

    @property
    def is_whole(self) -> bool:
        """Whether nearly all of the overlap matches."""
        return self.agreement >= _MIN_WHOLE_AGREEMENT


@dataclass(frozen=True)
class VerifiedMatch:
    image: ImageRecord
    evidence: Evidence
    outline: Polygon
    """The shared region in `image`."""
    query_outline: Polygon
    """The same vertices in the query."""
