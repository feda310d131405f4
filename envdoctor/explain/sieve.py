"""Picks the few lines that are worth a closer look, at the speed of a few passes in C.

A line's shape is its text, folded. Logs repeat few shapes, so each is searched once. New ones are searched together:
their words rule out nearly all phrases, and each phrase that is left costs one `find`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, compress, count

from envdoctor.explain.phrases import Phrase, fold

#: The shapes are forgotten when they take about this many bytes.
_MEMORY = 24 << 20
_BYTES_PER_SHAPE = 120
#: A line that shows the job at work has one of these words, once folded, and a figure to go with it.
_STEP_WORDS = (b" loss ", b" epoch ", b" bus bandwidth ")
_STEP = re.compile(rb"(?i)(?:loss|bus bandwidth)[\w'\" :=|]{0,16}\d\.\d|epoch[ :=\[]{1,3}\d")


@dataclass(frozen=True)
class Sifted:
    #: For each line that may match, by its place in the block: the phrases that it may match.
    suspects: dict[int, tuple[Phrase, ...]]
    #: For each line, how many lines of the block up to it report a training step.
    steps: list[int]


class Sieve:
    def __init__(self, phrases: Iterable[Phrase]) -> None:
        self._by_word: dict[bytes, list[Phrase]] = defaultdict(list)
        for phrase in phrases:
            self._by_word[max(phrase.words, key=len, default=b"")].append(phrase)
        self._seen: set[bytes] = set()
        self._suspect: dict[bytes, tuple[Phrase, ...]] = {}
        self._steps: set[bytes] = set()
        self._size = 0

    def sift(self, block: bytes) -> Sifted:
        if self._size > _MEMORY:
            self._seen, self._suspect, self._steps, self._size = set(), {}, set(), 0
        shapes = fold(block).split(b"\n")
        if new := set(shapes) - self._seen:
            self._learn(list(new), dict(zip(shapes, block.split(b"\n"), strict=True)))
        places = compress(count(), map(self._suspect.__contains__, shapes))
        suspects = {place: self._suspect[shapes[place]] for place in places}
        return Sifted(suspects, list(accumulate(map(self._steps.__contains__, shapes), initial=0))[1:])

    def _learn(self, shapes: list[bytes], samples: dict[bytes, bytes]) -> None:
        text = b" \n ".join([b"", *shapes, b""])
        self._seen.update(shapes)
        self._size += len(text) + _BYTES_PER_SHAPE * len(shapes)
        words = {b"", *text.split()}
        for word in _STEP_WORDS:
            worded = (shapes[place] for place in _lines_with(word, text))
            self._steps.update(shape for shape in worded if _STEP.search(samples[shape]))
        letters = text.translate(None, b" ")
        for word in words & self._by_word.keys():
            for phrase in self._by_word[word]:
                if phrase.words <= words:
                    for place in _lines_with(phrase.anchor, letters):
                        self._suspect[shapes[place]] = (*self._suspect.get(shapes[place], ()), phrase)


def _lines_with(needle: bytes, text: bytes) -> Iterator[int]:
    """The places of the lines that hold `needle`, in a text in which each line follows and ends in a line end."""
    place, start = -1, 0
    while (found := text.find(needle, start)) >= 0:
        place += text.count(b"\n", start, found)
        yield place
        start = text.index(b"\n", found)
