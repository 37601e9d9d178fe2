"""The eight EXIF orientations."""

from dataclasses import dataclass

from PIL import ExifTags, Image

from serupa.models.imaging.decoded_image import Box


@dataclass(frozen=True)
class Orientation:
    """The transforms that make stored pixels upright, in the order in which they apply."""

    swap_axes: bool = False
    flip_horizontal: bool = False
    flip_vertical: bool = False

    @staticmethod
    def from_image(image: Image.Image) -> Orientation:
        try:
            value = image.getexif().get(ExifTags.Base.Orientation)
        except Exception:  # Corrupt EXIF raises many exception types; the pixels remain valid.
            value = None
        return Orientation.from_exif_value(value)

    @staticmethod
    def from_exif_value(value: object) -> Orientation:
        """Convert a value of the Orientation tag. Any value other than 2 to 8 means upright."""
        return Orientation(value in (5, 6, 7, 8), value in (2, 3, 6, 7), value in (3, 4, 7, 8))

    def get_upright_size(self, stored_size: tuple[int, int]) -> tuple[int, int]:
        return stored_size[::-1] if self.swap_axes else stored_size

    def to_stored_box(self, box: Box, upright_size: tuple[int, int]) -> Box:
        """Convert `box` from upright coordinates to those of the stored pixels."""
        x = upright_size[0] - box.x - box.w if self.flip_horizontal else box.x
        y = upright_size[1] - box.y - box.h if self.flip_vertical else box.y
        return Box(y, x, box.h, box.w) if self.swap_axes else Box(x, y, box.w, box.h)

    def apply(self, image: Image.Image) -> Image.Image:
        if self.swap_axes:
            image = image.transpose(Image.Transpose.TRANSPOSE)
        if self.flip_horizontal:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self.flip_vertical:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return image


UPRIGHT_ORIENTATION = Orientation()
