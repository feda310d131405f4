"""Picks the few lines that are worth a closer look, at the speed of a few passes in C.

A line's shape is its text, folded. Logs repeat few shapes, so each is searched once. New ones are searched together:
their words rule out nearly all phrases, and each phrase that is left costs one `find`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

from envdoctor.explain.phrases import Phrase, fold

#: The shapes are forgotten when they take about this many bytes.
_MEMORY = 24 << 20
_BYTES_PER_SHAPE = 120
_PLAIN, _STEP, _SUSPECT, _NEW = range(4)


@dataclass(frozen=True)
class Mark:
    """A kind of line that no phrase can spell: it holds one of `words`, and matches `pattern` as it stands."""

    words: tuple[bytes, ...]
    pattern: re.Pattern[bytes]


#: A line that shows the job at work.
_AT_WORK = Mark(
    (b"loss", b"epoch", b"bus bandwidth"),
    re.compile(rb"(?i)(?:loss|bus bandwidth)[\w'\" :=|]{0,16}\d\.\d|epoch[ :=\[]{1,3}\d"),
)


class Block:
    """Some lines of a log, and the kind of each."""

    def __init__(self, text: bytes) -> None:
        self._text = text
        self.shapes = fold(text).split(b"\n")
        self.kinds = bytearray()

    @cached_property
    def lines(self) -> list[bytes]:
        return self._text.split(b"\n")

    def places(self, kind: int = _SUSPECT) -> Iterator[int]:
        """Where the lines are that may match."""
        place = -1
        while (place := self.kinds.find(kind, place + 1)) >= 0:
            yield place

    def steps(self, end: int | None = None) -> int:
        """How many lines before `end` show the job at work."""
        return self.kinds.count(_STEP, 0, end)


class Sieve:
    def __init__(self, phrases: Iterable[Phrase], mark: Mark) -> None:
        self._mark = mark
        self._by_word: dict[bytes, list[Phrase]] = defaultdict(list)
        for phrase in phrases:
            self._by_word[max(phrase.words, key=len, default=b"")].append(phrase)
        self._forget()

    def sift(self, text: bytes) -> Block:
        if self._size > _MEMORY:
            self._forget()
        block = Block(text)
        block.kinds = bytearray(map(self._kinds.get, block.shapes, repeat(_NEW)))
        if new := list(block.places(_NEW)):
            self._learn({block.shapes[place]: block.lines[place] for place in new})
            for place in new:
                block.kinds[place] = self._kinds[block.shapes[place]]
        return block

    def phrases_for(self, shape: bytes) -> list[Phrase]:
        """Those that a line of this shape may match."""
        return self._phrases.get(shape, [])

    def drop(self, phrase: Phrase) -> None:
        """Stop looking for a phrase, from the next block on."""
        alike = self._by_word[max(phrase.words, key=len, default=b"")]
        if phrase in alike:
            alike.remove(phrase)
            self._size = _MEMORY + 1

    def _forget(self) -> None:
        self._kinds: dict[bytes, int] = {}
        self._phrases: dict[bytes, list[Phrase]] = {}
        self._size = 0

    def _learn(self, samples: dict[bytes, bytes]) -> None:
        shapes = list(samples)
        text = b"\n".join([b"", *shapes, b""])
        self._size += len(text) + _BYTES_PER_SHAPE * len(shapes)
        self._kinds.update(dict.fromkeys(shapes, _PLAIN))
        for kind, mark in ((_STEP, _AT_WORK), (_SUSPECT, self._mark)):
            worded = {shapes[place] for word in mark.words for place in _lines_with(fold(word), text)}
            self._kinds.update((shape, kind) for shape in worded if mark.pattern.search(samples[shape]))
        words = {b"", *text.split()}
        letters = text.translate(None, b" ")
        for word in sorted(words & self._by_word.keys()):
            for phrase in self._by_word[word]:
                if phrase.words <= words:
                    for place in _lines_with(phrase.anchor, letters):
                        self._consider(phrase, shapes[place], samples[shapes[place]].lower())

    def _consider(self, phrase: Phrase, shape: bytes, sample: bytes) -> None:
        if all(word in sample for word in phrase.spelling):
            self._kinds[shape] = _SUSPECT
            self._phrases.setdefault(shape, []).append(phrase)


def _lines_with(needle: bytes, text: bytes) -> Iterator[int]:
    """The places of the lines that hold `needle`, in a text in which each line follows and ends in a line end."""
    place, start = -1, 0
    while (found := text.find(needle, start)) >= 0:
        place += text.count(b"\n", start, found)
        yield place
        start = text.index(b"\n", found)
