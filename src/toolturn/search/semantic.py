"""Sentence embeddings from an ONNX model, on the CPU. No query or tool leaves the machine."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from tokenizers import Tokenizer, Truncation

from ..wire.json import clean
from .index import DEFAULT_MODEL
from .text import spaced

MAX_TOKENS = 128
SHORTLIST = 40
WEAK_MATCH = 20  # About the BM25 score of one rare word. It keeps the best of some poor matches from counting in full.


class Semantic:
    def __init__(self, model: str, texts: Sequence[str], summaries: Sequence[str]) -> None:
        self._tokenizer, self._session = _load(model)
        self._inputs = [input.name for input in self._session.get_inputs()]
        self._vectors = np.stack([_unit(self._tokens(text).mean(axis=0)) for text in texts])
        # A vector for every token of every tool would fill the memory, so they are made again for the shortlist.
        self._tokens_of = lru_cache(maxsize=256)(lambda place: _unit(self._tokens(summaries[place])))

    def rank(self, query: str, lexical: dict[int, float], k: int) -> list[int]:
        """The best places. Scores are added, not ranks, so that a clear lead on one side counts."""
        tokens = self._tokens(query)
        meaning = self._vectors @ _unit(tokens.mean(axis=0))
        words = np.zeros_like(meaning)
        words[list(lexical)] = list(lexical.values())
        words /= 4 * (words.max() + WEAK_MATCH)
        places: list[int] = np.argsort(-(meaning + words), kind="stable")[: max(k, SHORTLIST)].tolist()
        tokens = _unit(tokens)

        def score(place: int) -> Any:
            # How near each token of the summary comes to some token of the query, whose other words do no harm.
            covered = (self._tokens_of(place) @ tokens.T).max(axis=1).mean()
            return (meaning[place] + 2 * covered) / 3 + words[place]

        return [*sorted(places[:SHORTLIST], key=score, reverse=True), *places[SHORTLIST:]]

    def _tokens(self, text: str) -> Any:
        # One text at a time: there is no padding to pay for, and a vector does not depend on the rest of a batch.
        text = spaced(clean(text[: 20 * MAX_TOKENS]))
        ids = np.array([self._tokenizer.encode(text, padding=None, truncation=Truncation(MAX_TOKENS)).ids], np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return self._session.run(None, {name: given[name] for name in self._inputs})[0][0]


def _unit(vectors: Any) -> Any:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@lru_cache(maxsize=2)
def _load(model: str) -> tuple[Any, Any]:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    tokenizer = Tokenizer.from_file(_file(model, "tokenizer.json")).compile()
    # The default has 8-bit weights that rank as well in a third of the time.
    weights = _file(model, "onnx/model_quantized.onnx" if model == DEFAULT_MODEL else "onnx/model.onnx")
    return tokenizer, onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])


def _file(model: str, name: str) -> str:
    if Path(model).is_dir():
        return str(Path(model, name))
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, name)
