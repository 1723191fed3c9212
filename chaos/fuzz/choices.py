"""Turning a fuzzer's bytes into inputs that are nearly right, since those get furthest."""

import copy

ODD_VALUES = (
    None, True, 0, -1, 1.5, 2**31, 2**70, 1e308, "", " ", "x", "\ud83d", "\0", "{", [], [None], ["x"], [[]], [{}], {},
    {"type": []}, {"text": 1},
)  # fmt: skip


class Choices:
    """Once the bytes run out, every choice is the first."""

    def __init__(self, data):
        self._data, self._at = data, 0

    def bytes(self, count):
        self._at += count
        return self._data[self._at - count : self._at]

    def below(self, limit):
        return int.from_bytes(self.bytes(1 if limit <= 256 else 2)) % limit

    def pick(self, options):
        return options[self.below(len(options))]

    def text(self, words, most=30):
        """Some of these words, with a few characters of any kind between them."""
        pieces = (self.pick([*words, None]) for _ in range(self.below(most)))
        return "".join(self.bytes(3).decode(errors="replace") if piece is None else piece for piece in pieces)

    def damaged(self, records):
        """A copy of a list of JSON values, with a few things lost, repeated, moved or of the wrong type."""
        records = copy.deepcopy(records)
        for _ in range(self.below(5)):
            if not (places := list(_places(records))):
                break
            (holder, key), (other, other_key) = self.pick(places), self.pick(places)
            match self.below(5):
                case 0:
                    del holder[key]
                case 1:
                    holder[key] = copy.deepcopy(other[other_key])
                case 2:
                    records.insert(self.below(len(records)), copy.deepcopy(self.pick(records)))
                case _:
                    holder[key] = copy.deepcopy(self.pick(ODD_VALUES))
        return records


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])
