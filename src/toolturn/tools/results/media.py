"""What a conversation has used of the API's limits on images and PDFs.

Every request carries the whole history, so the limits of a request are those of the conversation, and whatever is
admitted once is paid for until the end. The figures are those of the strictest platform.
"""

import base64
import io
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from ...wire.json import JSON
from ...wire.models import traits
from .formats import DAMAGED, PDF, Refused, check_size, image_size, pdf_pages, sniff

MAX_BYTES = 15_000_000  # In base64. Bedrock takes 20 MB a request; the rest is for a context window full of text.
MAX_IMAGE_BYTES = 5_000_000  # In base64.
MAX_PAGES = 100
MAX_SIDE = 8000
MANY = 20  # With more images than this in a request, every one of them must fit within SAFE_SIDE.
SAFE_SIDE = 2000

_MIN_IMAGE_BYTES = 100_000  # An image squeezed into less room than this would not be worth seeing.
_READABLE = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "ICO", "PPM", "AVIF")  # None runs an outside program.
_FULL = "the conversation has no room left for it within the API's request size"


class Media:
    """Admits images and PDFs to one conversation. Safe from any thread.

    `messages` is read once, when it is first needed. `citations=False` turns citations off in every result.
    """

    def __init__(self, messages: Sequence[JSON] = (), model: str | None = None, *, citations: bool = True) -> None:
        self._unread = messages
        self._model = model
        self._lock = threading.Lock()
        self._images = self._pages = self._bytes = 0
        self._large = False  # Whether some image is, or may be, beyond SAFE_SIDE.
        self._cited: dict[str, bool] = {} if citations else {"document": False, "search_result": False}

    def image(self, image: Any) -> tuple[JSON, str | None]:
        """The source for an image, given as bytes or a PIL image, and a note if it was scaled. Raises `Refused`."""
        with self._lock:
            self._read_history()
            self._check_image(large=False)
            room = min(MAX_IMAGE_BYTES, MAX_BYTES - self._bytes) // 4 * 3
            data, original, size = _fit(image, room)
            self._add_image(large=max(size) > SAFE_SIDE)
            note = "[image scaled from {}x{} to {}x{} pixels]".format(*original, *size)
            return self._source(data), note if size != original else None

    def pdf(self, data: bytes) -> JSON:
        """The source for a PDF. Raises `Refused`."""
        with self._lock:
            self._read_history()
            if len(data) > (MAX_BYTES - self._bytes) // 4 * 3:
                raise Refused(f"it is {len(data):,} bytes, and {_FULL}")
            pages = pdf_pages(data)
            room = min(MAX_PAGES, self._max_images() - self._images) - self._pages
            if pages > room:
                raise Refused(f"it has {pages:,} pages, and the conversation has room for {max(room, 0)} more")
            self._pages += pages
            return self._source(data)

    def uploaded_image(self) -> None:
        """Counts an image in the Files API, whose size is unknown. Raises `Refused`."""
        with self._lock:
            self._read_history()
            self._add_image(large=True)

    def cited(self, kind: str, wanted: bool) -> bool:
        """Whether a block has citations. The API wants all blocks of a kind alike, so the first one decides."""
        with self._lock:
            self._read_history()
            return self._cited.setdefault(kind, wanted)

    def _source(self, data: bytes) -> JSON:
        text = base64.b64encode(data).decode()
        self._bytes += len(text)
        return {"type": "base64", "media_type": sniff(data), "data": text}

    def _max_images(self) -> int:
        return 600 if (traits(self._model or "").context_window or 0) > 200_000 else 100

    def _check_image(self, *, large: bool) -> None:
        if self._images + self._pages >= self._max_images():
            raise Refused(f"the conversation has reached the API's limit of {self._max_images()} images")
        if self._images >= MANY and (large or self._large):
            raise Refused(f"the API takes only {MANY} images in a conversation where one is over {SAFE_SIDE} pixels")

    def _add_image(self, *, large: bool) -> None:
        self._check_image(large=large)
        self._images += 1
        self._large |= large

    def _read_history(self) -> None:
        messages, self._unread = self._unread, ()
        self._count(messages)

    def _count(self, blocks: Iterable[Any]) -> None:
        for block in blocks:
            if not isinstance(block, dict):
                continue
            kind, source = block.get("type"), block.get("source")
            if kind in ("document", "search_result"):
                self._cited.setdefault(kind, wants_citations(block))
            if kind in ("image", "document") and isinstance(source, dict):
                self._count_source(kind, source)
            content = block.get("content", source)
            if isinstance(content, list | tuple | dict):
                self._count([content] if isinstance(content, dict) else content)

    def _count_source(self, kind: str, source: JSON) -> None:
        text = source.get("data", "") if source.get("type") == "base64" else ""
        self._images += kind == "image"
        try:
            self._bytes += len(text)
            if kind == "image":
                self._large = self._large or max(image_size(base64.b64decode(text))) > SAFE_SIDE
            elif source.get("media_type") == PDF:
                self._pages += pdf_pages(base64.b64decode(text))
        except (Refused, ValueError, TypeError):
            self._large |= kind == "image"


def wants_citations(block: JSON) -> bool:
    citations = block.get("citations")
    return isinstance(citations, dict) and citations.get("enabled") is True


def _fit(image: Any, room: int) -> tuple[bytes, tuple[int, int], tuple[int, int]]:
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
        # Scaled even while the API would take it: one large image would limit the conversation to MANY for good.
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
            raise Refused(_FULL)
        if photo:
            side = max(picture.size) * 3 // 4
        elif picture.mode == "RGBA":
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
        photo = True
