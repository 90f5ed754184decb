"""What a conversation has used of the API's limits on images and PDFs.

Every request carries the whole history, so the limits of a request are those of the conversation, and whatever is
admitted once is paid for until the end. The figures are those of the strictest platform.
"""

import base64
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from ...wire.json import JSON
from ...wire.models import traits
from .formats import PDF, Refused, image_size, pdf_pages, sniff
from .images import FULL, SAFE_SIDE, fit

MAX_BYTES = 15_000_000  # In base64. Bedrock takes 20 MB a request; the rest is for a context window full of text.
MAX_IMAGE_BYTES = 5_000_000  # In base64.
MAX_PAGES = 100
MANY = 20  # With more images than this in a request, every one of them must fit within SAFE_SIDE.


class Media:
    """Admits images and PDFs to one conversation. Safe from any thread.

    `messages` are read when they are first needed. `citations=False` turns citations off in every result.
    """

    def __init__(self, messages: Iterable[JSON] = (), model: str | None = None, *, citations: bool = True) -> None:
        self._unread = deque(messages)
        self._model = model
        self._lock = threading.Lock()
        self._images = self._pages = self._bytes = 0
        self._large = False  # Whether some image is, or may be, beyond SAFE_SIDE.
        self._cited: dict[str, bool] = {} if citations else {"document": False, "search_result": False}

    def replied(self, content: list[JSON]) -> None:
        """A server tool can fetch a PDF. This takes no lock, which a thread may hold while it scales an image."""
        self._unread.extend(content)

    def image(self, image: Any) -> tuple[JSON, str | None]:
        """The source for an image, given as bytes or a PIL image, and a note if it was scaled. Raises `Refused`."""
        with self._lock:
            self._read_history()
            self._check_image(large=False)
            room = min(MAX_IMAGE_BYTES, MAX_BYTES - self._bytes) // 4 * 3
            data, original, size = fit(image, room)
            self._add_image(large=max(size) > SAFE_SIDE)
            note = "[image scaled from {}x{} to {}x{} pixels]".format(*original, *size)
            return self._source(data), note if size != original else None

    def pdf(self, data: bytes) -> JSON:
        """The source for a PDF. Raises `Refused`."""
        with self._lock:
            self._read_history()
            if len(data) > (MAX_BYTES - self._bytes) // 4 * 3:
                raise Refused(f"it is {len(data):,} bytes, and {FULL}")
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
        while self._unread:
            self._count([self._unread.popleft()])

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
