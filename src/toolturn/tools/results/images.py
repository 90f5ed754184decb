"""Makes one image fit the API's limits: with Pillow by scaling and recompressing it, and otherwise not at all."""

import io
from typing import Any

from .formats import DAMAGED, Refused, check_size, image_size, sniff

MAX_SIDE = 8000
SAFE_SIDE = 2000
_MIN_IMAGE_BYTES = 100_000  # An image squeezed into less room than this would not be worth seeing.
_READABLE = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "ICO", "PPM", "AVIF")  # None runs an outside program.
FULL = "the conversation has no room left for it within the API's request size"


def fit(image: Any, room: int) -> tuple[bytes, tuple[int, int], tuple[int, int]]:
    """An image of at most `room` bytes, its size as given, and its size now."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        size = image_size(image)
        if max(size) > MAX_SIDE or len(image) > room:
            raise Refused(
                f"it is {size[0]}x{size[1]} pixels and {len(image):,} bytes, over the limit of {MAX_SIDE} pixels a side"
                f" or {max(room, 0):,} bytes; with toolturn[images] installed it would be shrunk"
            ) from None
        return image, size, size
    data = image if isinstance(image, bytes) else b""
    size = image_size(data) if sniff(data) else (0, 0)
    try:
        picture = Image.open(io.BytesIO(data), formats=_READABLE) if image is data else image
        check_size(*picture.size)
        picture.load()
        # Scaled even while the API would take it: one large image would limit the conversation to 20 for good.
        if size == picture.size and max(size) <= SAFE_SIDE and len(data) <= room:
            return data, size, size
        photo = picture.format in ("JPEG", "MPO")
        picture = ImageOps.exif_transpose(picture)
        data, size = _shrink(picture, room, photo=photo)
    except Refused:
        raise
    except Exception:
        raise Refused(DAMAGED if sniff(data) else "it is not a readable image") from None
    return data, picture.size, size


def _shrink(picture: Any, room: int, *, photo: bool) -> tuple[bytes, tuple[int, int]]:
    from PIL import Image

    if picture.mode.startswith(("I", "F")):  # More than 8 bits a pixel: a plain conversion would clip it to white.
        picture = picture.convert("F")
        peak = max(picture.getextrema()[1], 255)
        picture = picture.point(lambda level: level * (255 / peak))
    picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    side = SAFE_SIDE
    while True:
        picture.thumbnail((side, side))
        out = io.BytesIO()
        picture.save(out, "JPEG" if photo else "PNG", quality=85, compress_level=3, icc_profile=None)
        if out.tell() <= room:
            return out.getvalue(), picture.size
        if room < _MIN_IMAGE_BYTES:
            raise Refused(FULL)
        if photo:
            side = max(picture.size) * 3 // 4
        elif picture.mode == "RGBA":
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
        photo = True
