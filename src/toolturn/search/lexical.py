"""BM25 on tantivy. A query is made of terms and never parsed, so no text is syntax.

Word stems find the same word in another form. Runs of four letters find what an English stemmer cannot: compounds,
misspellings and the inflections of other languages.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import tantivy
from tantivy import Filter, Occur, Query, TextAnalyzerBuilder, Tokenizer

from ..wire.json import clean
from .text import spaced

WEIGHTS = {"name": 0.5, "stems": 1.0, "grams": 0.25}  # A word has about four grams.
MIN_GRAMS = 3  # Fewer are shared by chance, as "ing " is.
MAX_TERMS = 128  # For each field. A long query keeps its rarest, which carry its meaning and are the cheapest.

_WORDS = TextAnalyzerBuilder(Tokenizer.regex(r"[\p{L}\p{M}\p{N}]+")).build()
_STEMS = TextAnalyzerBuilder(Tokenizer.whitespace()).filter(Filter.stemmer("english")).build()
_PLAIN = (
    TextAnalyzerBuilder(Tokenizer.whitespace()).filter(Filter.ascii_fold()).filter(Filter.stopword("english")).build()
)
_ANALYZERS = {"name": _STEMS, "stems": _STEMS, "grams": TextAnalyzerBuilder(Tokenizer.ngram(4, 4)).build()}
# Thai, Lao, Burmese, Khmer, kana, Han and Hangul: no space marks where a word ends.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")


class Lexical:
    """An index of (name, text) pairs."""

    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        builder = tantivy.SchemaBuilder()
        for field in WEIGHTS:
            builder.add_text_field(field, tokenizer_name=field, index_option="freq")
        self._schema = builder.add_unsigned_field("place", fast=True).build()
        index = tantivy.Index(self._schema)
        index.config_reader("manual")
        for field, analyzer in _ANALYZERS.items():
            index.register_tokenizer(field, analyzer)
        with index.writer(num_threads=1) as writer:  # One thread keeps the order, by which ties are broken.
            for place, (name, text) in enumerate(entries):
                words = _words(text)
                document = tantivy.Document(name=_words(name), stems=words, grams=words)
                document.add_unsigned("place", place)
                writer.add_document(document)
        index.reload()
        self._searcher = index.searcher()

    def scores(self, query: str, limit: int) -> dict[int, float]:
        """The best matches by their place, best first."""
        words, searcher = _words(query), self._searcher
        hits = searcher.search(
            Query.boolean_query([(Occur.Should, self._match(f, words)) for f in WEIGHTS]), limit
        ).hits
        places = searcher.fast_field_values("place", [address for _, address in hits])
        return {int(place or 0): score for place, (score, _) in zip(places, hits, strict=True)}

    def _match(self, field: str, words: str) -> Query:
        counts = sorted((self._searcher.doc_freq(field, term), term) for term in set(_ANALYZERS[field].analyze(words)))
        terms = [term for count, term in counts if count][:MAX_TERMS]
        clauses = [(Occur.Should, Query.term_query(self._schema, field, term, "freq")) for term in terms]
        return Query.boost_query(Query.boolean_query(clauses, MIN_GRAMS if field == "grams" else 1), WEIGHTS[field])


def _words(text: str) -> str:
    """The words of a text in one spelling, each between spaces."""
    return " " + "".join(map(_spell, text.split()))


@lru_cache(maxsize=1 << 16)
def _spell(chunk: str) -> str:
    chunk = _UNSPACED.sub(_pairs, unicodedata.normalize("NFKC", clean(chunk)))
    # "GitHub" must match both "github" and "git_hub".
    forms = [form for word in _WORDS.analyze(chunk) for form in dict.fromkeys((word, spaced(word)))]
    return "".join(f"{word} " for word in _PLAIN.analyze(" ".join(forms).casefold()))


def _pairs(run: re.Match[str]) -> str:
    """Each character and each pair of neighbours, one of which is likely to be a word."""
    text = run[0]
    return f" {' '.join([*text, *map(str.__add__, text, text[1:])])} "
