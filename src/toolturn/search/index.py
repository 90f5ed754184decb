"""`ToolIndex`. Nothing is imported or built until the first search, and a query always gets the same answer."""

import os
import re
import threading
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

from ..errors import DefinitionError, UsageError
from ..tools.tool import Tool, as_tool
from .text import full_text, summary

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
QUERY_CHARS = 10_000
FUSED = 200  # Lexical hits that count in a hybrid search.

_IDENTIFIER = re.compile(r"\w+(?:[-.]+\w+)*")
_COMPOUND = re.compile(r"[_.]|[a-z][A-Z]|-.*-")


class ToolIndex:
    """Tools, searched by name, description and parameters. Threads can share it.

    `semantic` adds a search by meaning: True for the default model, or a Hugging Face repository or folder.
    """

    def __init__(self, tools: Iterable[Callable[..., Any]], *, semantic: bool | str | os.PathLike[str] = False) -> None:
        self._tools = [as_tool(tool) for tool in tools]
        self._model = DEFAULT_MODEL if semantic is True else os.path.expanduser(semantic) if semantic else None
        if self._model and not all(map(find_spec, ("onnxruntime", "tokenizers", "huggingface_hub"))):
            raise DefinitionError('Semantic search needs an extra; install it with: pip install "toolturn[semantic]"')
        is_path = isinstance(semantic, os.PathLike) or str(semantic).startswith((".", "/", "~"))
        if self._model and is_path and not os.path.isdir(self._model):
            raise DefinitionError(
                f"There is no folder {self._model!r} to read an embedding model from; correct the path."
            )
        self._lock = threading.Lock()
        self._names: dict[str, list[int]] = {}

    def search(self, query: str, k: int = 5) -> list[Tool[..., Any]]:
        """At most `k` tools, best first. Those that the query names come before the rest."""
        if not isinstance(query, str) or not isinstance(k, int) or k < 0:
            raise UsageError(f"search takes a text and a count of 0 or more, not {query!r:.50} and {k!r:.50}.")
        query, k = query[:QUERY_CHARS].strip(), min(k, len(self._tools))
        if not (query and k):
            return []
        with self._lock:
            if not self._names:
                self._build()
        scores = self._lexical.scores(query, max(k, FUSED) if self._semantic else k)
        ranked = self._semantic.rank(query, scores, k) if self._semantic else scores
        return [self._tools[place] for place in dict.fromkeys([*self._named(query), *ranked])][:k]

    def _build(self) -> None:
        from .lexical import Lexical

        self._semantic = self._embed(self._model) if self._model else None
        self._lexical = Lexical((tool.source_name, full_text(tool)) for tool in self._tools)
        for place, tool in enumerate(self._tools):
            for name in {tool.name.casefold(), tool.source_name.casefold()}:
                self._names.setdefault(name, []).append(place)

    def _embed(self, model: str) -> Any:
        try:
            from .semantic import Semantic

            return Semantic(model, list(map(full_text, self._tools)), list(map(summary, self._tools)))
        except Exception as error:  # The libraries have no base class in common, and a model may load but not run.
            raise DefinitionError(
                f"The embedding model {model!r} cannot be used; name a Hugging Face repository that can be reached, or "
                f"a folder, with tokenizer.json and onnx/model.onnx. {type(error).__name__}: {error}"
            ) from error

    def _named(self, query: str) -> list[int]:
        """A name that is also a plain word, such as `add`, counts only as the whole query."""
        names = [query, query.strip("`'\""), *filter(_COMPOUND.search, _IDENTIFIER.findall(query))]
        places = [place for name in names for place in self._names.get(name.casefold(), ())]
        return sorted(places, key=lambda place: self._tools[place].name != query)
