"""Find tools by what they do."""

from .index import ToolIndex

__all__ = ["ToolIndex"]
