"""Tiles: the rectangles of the score matrix in which some query sees some key.

A rank holds runs of positions. A tile is where one run of queries meets one run of keys inside one
document. Windows and causal masks are both a band round a diagonal. No tensor is involved here.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..context_parallel import TokenRun

ALL_SAMPLES = -1
UNLIMITED = 1 << 40


class Document(NamedTuple):
    """Queries and the keys that they may see, by position in the whole sequence."""

    sample: int  # or ALL_SAMPLES
    query_start: int
    query_stop: int
    key_start: int
    key_stop: int
    diagonal: int  # a query's window lies round the key this much further on
    is_masked: int  # whether the call's mask hides some of these keys


class Tile(NamedTuple):
    """A rectangle of scores. Query `i` sees key `j` if `low <= j - i <= high`, unless masked.

    Attributes:
        diagonal: Its document's.
    """

    queries: TokenRun
    keys: TokenRun
    low: int
    high: int
    sample: int
    is_masked: bool
    diagonal: int = 0

    @property
    def height(self) -> int:
        return self.queries.length

    @property
    def width(self) -> int:
        return self.keys.length

    @property
    def hides_earlier_keys(self) -> bool:
        return self.low > 1 - self.height

    @property
    def hides_later_keys(self) -> bool:
        return self.high < self.width - 1

    def part(self, top: int, bottom: int, left: int, right: int) -> Iterator[Tile]:
        """Yield the part in those rows and columns, trimmed to the band, unless it is empty."""
        top = max(top, left - self.high, 0)
        bottom = min(bottom, min(right, self.width) - self.low, self.height)
        left = max(left, top + self.low)
        right = min(right, bottom + self.high, self.width)
        if (top, bottom, left, right) == (0, self.height, 0, self.width):
            yield self
        elif top < bottom and left < right:
            yield self._replace(
                queries=self.queries.part(top, bottom),
                keys=self.keys.part(left, right),
                low=self.low + top - left,
                high=self.high + top - left,
            )

    def rows(self, top: int, bottom: int) -> Iterator[Tile]:
        return self.part(top, bottom, 0, self.width)

    def columns(self, left: int, right: int) -> Iterator[Tile]:
        return self.part(0, self.height, left, right)

    def blocks(self, height: int, width: int) -> Iterator[Tile]:
        """Split the tile into parts of at most that size, leaving out empty ones."""
        for top in range(0, self.height, height):
            for strip in self.rows(top, top + height):
                for left in range(0, strip.width, width):
                    yield from strip.columns(left, left + width)


def tiles_of(
    document: Document,
    query_runs: Sequence[TokenRun],
    key_runs: Sequence[TokenRun],
    window: tuple[int, int],
) -> list[Tile]:
    """A document's tiles, from runs in order of position. In `window`, -1 is no limit."""
    before, after = (UNLIMITED if side < 0 else side for side in window)
    tiles: list[Tile] = []
    for queries in _within(query_runs, document.query_start, document.query_stop):
        for keys in _within(key_runs, document.key_start, document.key_stop):
            diagonal = queries.position + document.diagonal - keys.position
            tile = Tile(
                queries,
                keys,
                low=diagonal - before,
                high=diagonal + after,
                sample=document.sample,
                is_masked=bool(document.is_masked),
                diagonal=document.diagonal,
            )
            tiles += tile.rows(0, tile.height)
    return tiles


def joined(tiles: list[Tile]) -> list[Tile]:
    """One document's tiles, with neighbours merged where one band describes both.

    A rank's two chunks lie side by side in memory, so a causal ring has one tile for each step.
    Such a tile's positions are not consecutive, and it cannot be given a mask by position.
    """
    if any(tile.hides_earlier_keys or tile.is_masked for tile in tiles):
        return tiles
    for join in (_side_by_side, _one_above_the_other):
        fewer = tiles[:1]
        for tile in tiles[1:]:
            both = join(fewer[-1], tile)
            fewer[-1:] = [fewer[-1], tile] if both is None else [both]
        tiles = fewer
    return tiles


def _side_by_side(left: Tile, right: Tile) -> Tile | None:
    is_beside = left.queries == right.queries and left.keys.rows.stop == right.keys.row
    if not is_beside or left.hides_later_keys:
        return None
    keys = left.keys._replace(length=left.width + right.width)
    return left._replace(keys=keys, low=-UNLIMITED, high=left.width + right.high)


def _one_above_the_other(upper: Tile, lower: Tile) -> Tile | None:
    is_above = upper.keys.row == lower.keys.row and upper.queries.rows.stop == lower.queries.row
    are_full = upper.width == lower.width and not (upper.hides_later_keys or lower.hides_later_keys)
    # The upper's diagonal runs out at its last corner, and the lower's goes on from the next key.
    has_one_diagonal = upper.high + upper.height == upper.width == lower.high
    if not is_above or not (are_full or has_one_diagonal):
        return None
    queries = upper.queries._replace(length=upper.height + lower.height)
    return upper._replace(queries=queries, keys=lower.keys, low=-UNLIMITED)


def _within(runs: Sequence[TokenRun], start: int, stop: int) -> Iterator[TokenRun]:
    """The parts of `runs` between two positions."""
    index = bisect_right(runs, start, key=lambda run: run.position + run.length)
    while start < stop and index < len(runs) and runs[index].position < stop:
        run = runs[index]
        yield run.part(max(0, start - run.position), min(run.length, stop - run.position))
        index += 1
