"""Reads any part of a matrix of 4-bit integers, however they are packed into 32-bit words."""

from dataclasses import dataclass

import torch
from torch import Tensor

Indices = range | Tensor  # A range has a step of one.
PER_WORD = 8
# Which nibble of a word holds each of its eight values.
_IN_ORDER, _INTERLEAVED = (0, 1, 2, 3, 4, 5, 6, 7), (0, 4, 1, 5, 2, 6, 3, 7)
_ONE_IN_EACH = 0x11111111


@dataclass(frozen=True)
class Nibbles:
    """Stands for unsigned [..., rows, columns]."""

    words: Tensor  # int32, with an eighth of the rows if `down_rows`, and else of the columns
    down_rows: bool
    interleaved: bool = False
    signed: bool = False  # They are handed out with 8 added.
    less_one: bool = False

    def take(self, rows: Indices, columns: Indices) -> Tensor:
        """As uint8. It reads only the words that hold them."""
        if self.down_rows:
            return self._unpack(self.words, rows, columns)
        return self._unpack(self.words.mT, columns, rows).mT

    def take_pairs(self, rows: Indices, columns: Indices) -> Tensor:
        """Two columns to a byte, the first in its low half."""
        as_stored = not (self.down_rows or self.interleaved or self.signed or self.less_one)
        if as_stored and isinstance(columns, range) and columns.start % PER_WORD == 0:
            words = self.words[..., _words_of(columns)][..., as_index(rows), :]
            return (
                words.new_empty(words.shape)
                .copy_(words)
                .view(torch.uint8)[..., : len(columns) // 2]
            )
        values = self.take(rows, columns)
        return values[..., ::2] | values[..., 1::2] << 4

    def _unpack(self, words: Tensor, packed: Indices, across: Indices) -> Tensor:
        """The values of a word follow one another down the rows of `words`."""
        places = _INTERLEAVED if self.interleaved else _IN_ORDER
        # GPTQModel takes the ones from whole words, so a zero has borrowed from its neighbour.
        added = _ONE_IN_EACH if self.less_one else 0
        if isinstance(packed, range):
            words = words[..., _words_of(packed), :][..., as_index(across)] + added
            each = [(words >> 4 * place).to(torch.uint8) for place in places]
            first = packed.start % PER_WORD
            values = torch.stack(each, dim=-2).flatten(-3, -2)[..., first : first + len(packed), :]
        else:
            words = words[..., as_index(across)][..., packed // PER_WORD, :] + added
            shifts = 4 * packed.new_tensor(places, dtype=torch.int32)[packed % PER_WORD, None]
            values = (words >> shifts).to(torch.uint8)
        return values & 15 ^ 8 if self.signed else values & 15


def as_index(indices: Indices) -> slice | Tensor:
    return slice(indices.start, indices.stop) if isinstance(indices, range) else indices


def words_for(values: int) -> int:
    return -(-values // PER_WORD)


def _words_of(values: range) -> slice:
    return slice(values.start // PER_WORD, words_for(values.stop))
