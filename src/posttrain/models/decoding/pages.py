"""Keys and values of all rows, in pages that are written in place."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from posttrain.backend import use_triton
from posttrain.memory import allocate

PAGE = 64  # tokens; a multiple of the attention kernel's block

Shape = tuple[int, int]  # heads, and the size of one


def pages_for(length: int) -> int:
    return -(-length // PAGE)


class PagePool:
    """`planes[i]` is [pages * PAGE, heads, size], for `shapes[i]`: the keys or the values of one layer.

    Planes of one shape are slices of one tensor, so a page is cleared or copied in all layers at once. A full page is
    never written again, so forks of a row share it.
    """

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device) -> None:
        self._shapes, self.dtype, self.device = shapes, dtype, device
        self.page_bytes = PAGE * dtype.itemsize * sum(heads * size for heads, size in shapes)
        self.spare_pages = int(use_triton(device))  # past `capacity`, for the writes of a graph's padding tokens
        self.release()

    def release(self) -> None:
        self.tables: dict[Hashable, list[int]] = {}
        self.planes: list[Tensor] = []
        self.capacity = self.used = self.expected = 0
        self._stores: dict[Shape, Tensor] = {}
        self._holes: list[int] = []
        self._owners: Counter[int] = Counter()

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
        table = self.tables[row] = self.tables[source][: length // PAGE]
        self._owners.update(table)
        if length % PAGE:
            table.append(self._take())
            self._copy(self.tables[source][length // PAGE], table[-1])

    def drop(self, row: Hashable) -> None:
        self._owners.subtract(table := self.tables.pop(row, []))
        self._holes += [page for page in table if not self._owners[page]]

    def compact(self) -> None:
        """Move the last pages into the holes, so that exactly the first `used` are live."""
        if not self._holes:
            return
        end, self.used = self.used, self.used - len(self._holes)
        holes, self._holes = sorted(page for page in self._holes if page < self.used), []
        moves = dict(zip((page for page in range(self.used, end) if self._owners[page]), holes, strict=True))
        for old, new in moves.items():
            self._copy(old, new)
            self._owners[new] = self._owners.pop(old)
        for table in self.tables.values() if moves else ():
            table[:] = [moves.get(page, page) for page in table]

    def slots(self, row: Hashable, length: int) -> np.ndarray:
        """Where the row's first `length` tokens lie in a plane."""
        return (np.array(self.tables[row])[:, None] * PAGE + np.arange(PAGE)).ravel()[:length]

    def send(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def _take(self) -> int:
        if not self._holes:
            if self.used == self.capacity:
                self._grow(self.expected if self.expected > self.capacity else 2 * self.capacity + 1)
            self._holes.append(self.used)
            self.used += 1
        self._owners[self._holes[-1]] = 1
        return self._holes.pop()

    def _grow(self, capacity: int) -> None:
        stores = {}
        for shape, count in Counter(self._shapes).items():
            stores[shape] = allocate((count, capacity + self.spare_pages, PAGE, *shape), self.dtype, self.device)
            if self.used:
                stores[shape][:, : self.used] = self._stores[shape][:, : self.used]
        layers = {shape: iter(store.flatten(1, 2)) for shape, store in stores.items()}
        self._stores, self.capacity = stores, capacity
        self.planes = [next(layers[shape]) for shape in self._shapes]

    def _copy(self, old: int, new: int) -> None:
        for store in self._stores.values():
            store[:, new] = store[:, old]
