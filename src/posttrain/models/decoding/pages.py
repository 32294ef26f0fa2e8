"""Keys and values of all rows, in pages that are written in place."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from posttrain.products import allocate

PAGE = 64  # tokens; a multiple of the attention kernel's block

Shape = tuple[int, int]  # heads, and the size of one


def pages_for(length: int) -> int:
    return -(-length // PAGE)


class PagePool:
    """`planes[i]` is [pages * PAGE, heads, size], for `shapes[i]`: the keys or the values of one layer.

    Planes of one shape are slices of one tensor, so a page is cleared or copied in all layers at once. One page past
    `capacity` takes the writes of padding rows.
    """

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device) -> None:
        self._shapes, self.dtype, self.device = shapes, dtype, device
        self.page_bytes = PAGE * dtype.itemsize * sum(heads * size for heads, size in shapes)
        self.release()

    def release(self) -> None:
        self.tables: dict[Hashable, list[int]] = {}
        self.planes: list[Tensor] = []
        self.capacity = self.used = self.expected = 0
        self._stores: dict[Shape, Tensor] = {}
        self._holes: list[int] = []

    def extend(self, row: Hashable, length: int) -> list[int]:
        """The row's pages, after adding what `length` tokens need."""
        table = self.tables.setdefault(row, [])
        while len(table) * PAGE < length:
            table.append(self._take())
            # Attention multiplies the unused part by zero, which would not remove a stray NaN.
            for store in self._stores.values():
                store[:, table[-1]].zero_()
        return table

    def fork(self, source: Hashable, row: Hashable, length: int) -> None:
        self.tables[row] = [self._take() for _ in range(pages_for(length))]
        for old, new in zip(self.tables[source], self.tables[row], strict=False):
            self._copy(old, new)

    def drop(self, row: Hashable) -> None:
        self._holes += self.tables.pop(row, ())

    def compact(self) -> None:
        """Move the last pages into the holes, so that exactly the first `used` are live."""
        if not self._holes:
            return
        self.used -= len(self._holes)
        holes, self._holes = [page for page in self._holes if page < self.used], []
        for table in self.tables.values():
            for index, page in enumerate(table):
                if page >= self.used:
                    table[index] = holes.pop()
                    self._copy(page, table[index])

    def slots(self, row: Hashable, length: int) -> Tensor:
        """Where the row's first `length` tokens lie in a plane."""
        slots = np.array(self.tables[row])[:, None] * PAGE + np.arange(PAGE)
        return torch.from_numpy(slots.ravel()[:length]).to(self.device)

    def _take(self) -> int:
        if self._holes:
            return self._holes.pop()
        if self.used == self.capacity:
            self._grow(self.expected if self.expected > self.capacity else 2 * self.capacity + 1)
        self.used += 1
        return self.used - 1

    def _grow(self, capacity: int) -> None:
        stores = {}
        for shape, count in Counter(self._shapes).items():
            stores[shape] = allocate((count, capacity + 1, PAGE, *shape), self.dtype, self.device)
            if self.used:
                stores[shape][:, : self.used] = self._stores[shape][:, : self.used]
        layers = {shape: iter(store.flatten(1, 2)) for shape, store in stores.items()}
        self._stores, self.capacity = stores, capacity
        self.planes = [next(layers[shape]) for shape in self._shapes]

    def _copy(self, old: int, new: int) -> None:
        for store in self._stores.values():
            store[:, new] = store[:, old]
