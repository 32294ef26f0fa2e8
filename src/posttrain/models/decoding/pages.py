"""Keys and values of all rows, in pages that are written in place."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from posttrain.addresses import Arena
from posttrain.backend import use_triton
from posttrain.memory import allocate
from posttrain.models.decoding.fp8 import round_rows, widen_rows

PAGE = 64  # tokens; a multiple of the attention kernel's block

Shape = tuple[int, int]  # heads, and the size of one


def pages_for(length: int) -> int:
    return -(-length // PAGE)


class PagePool:
    """`planes[i]` is [pages * PAGE, heads, size], for `shapes[i]`: the keys or the values of one layer.

    With `fp8` these hold bytes, and as many further planes hold their scales. Planes of one shape are slices of one
    tensor, so a page is cleared or copied in all layers at once. A full page is never written again, so forks of a row
    share it.

    For the kernels, page 0 is nobody's and takes the writes of padding, `token_ids` holds the token at each slot, and
    a pool of the same capacity comes back at the same address after `release`.
    """

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, fp8: bool = False) -> None:
        self.dtype, self.device, self._fp8, self.uses_kernels = dtype, device, fp8, use_triton(device)
        self._kinds = [(shape, torch.uint8 if fp8 else dtype) for shape in shapes]
        self._kinds += [((heads, 1), torch.float32) for heads, _ in shapes if fp8]
        self.page_bytes = PAGE * sum(heads * size * dtype.itemsize for (heads, size), dtype in self._kinds)
        self.spare_pages = int(self.uses_kernels)
        self.last_capacity = 0  # the last that was `expected`, for which graphs may have been captured
        self._arena = Arena(device)
        self.release()

    def release(self) -> None:
        self.tables: dict[Hashable, list[int]] = {}
        self.planes: list[Tensor] = []
        self.token_ids = torch.empty(0)
        self.capacity, self.expected, self.used = 0, 0, self.spare_pages
        self._stores: list[Tensor] = []
        self._holes: list[int] = []
        self._owners: Counter[int] = Counter()

    @property
    def free_pages(self) -> int:
        """That it can give without growing."""
        return self.capacity + self.spare_pages - self.used + len(self._holes)

    def extend(self, row: Hashable, length: int) -> list[int]:
        """The row's pages, after adding what `length` tokens need."""
        table = self.tables.setdefault(row, [])
        while len(table) * PAGE < length:
            table.append(self._take())
            # Attention in torch multiplies the unused part by zero, which would not remove a stray NaN.
            for store in () if self.uses_kernels else self._stores:
                store[:, table[-1]].zero_()
        return table

    def trim(self, row: Hashable, length: int) -> None:
        """Free the pages that `length` tokens do not need, if the row is known."""
        table = self.tables.get(row, [])
        surplus, table[pages_for(length) :] = table[pages_for(length) :], []
        self._owners.subtract(surplus)
        self._holes += [page for page in surplus if not self._owners[page]]

    def fork(self, source: Hashable, row: Hashable, length: int) -> None:
        table = self.tables[row] = self.tables[source][: length // PAGE]
        self._owners.update(table)
        if length % PAGE:
            table.append(self._take())
            self._copy(self.tables[source][length // PAGE], table[-1])

    def drop(self, row: Hashable) -> None:
        self.trim(row, 0)
        self.tables.pop(row, None)

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Both are [tokens, heads, size]."""
        for index, states in enumerate((key, value), 2 * layer):
            if self._fp8:
                round_rows(states, self.planes[index], self.planes[len(self.planes) // 2 + index], slots)
            else:
                self.planes[index].index_copy_(
                    0, slots, states if states.dtype == self.dtype else states.to(self.dtype)
                )

    def stored(self, layer: int) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
        """A layer's keys and values as they lie, and their scales if they are FP8."""
        planes, first = self.planes, len(self.planes) // 2 + 2 * layer
        return planes[2 * layer], planes[2 * layer + 1], (planes[first], planes[first + 1]) if self._fp8 else None

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        """A layer's keys and values in `dtype`. For FP8, that copies all pages in use."""
        keys, values, scales = self.stored(layer)
        if scales is None:
            return keys, values
        live = slice(self.used * PAGE)
        return widen_rows(keys[live], scales[0][live], self.dtype), widen_rows(
            values[live], scales[1][live], self.dtype
        )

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
        if not self.free_pages:
            self._grow(self.expected if self.expected > self.capacity else 2 * self.capacity + 1)
        if not self._holes:
            self._holes.append(self.used)
            self.used += 1
        self._owners[self._holes[-1]] = 1
        return self._holes.pop()

    def _grow(self, capacity: int) -> None:
        kinds, pages = Counter(self._kinds), capacity + self.spare_pages
        specs = [((count, pages, PAGE, *shape), dtype) for (shape, dtype), count in kinds.items()]
        if self.uses_kernels:
            stores = self._arena.allocate([*specs, ((1, pages, PAGE), torch.int32)])
            self.token_ids, self.last_capacity = stores[-1].zero_().view(-1), self.expected
        else:
            stores = [allocate(shape, dtype, self.device) for shape, dtype in specs]
        for store, old in zip(stores, self._stores, strict=False):
            store[:, : self.used] = old[:, : self.used]
        layers = {kind: iter(store.flatten(1, 2)) for kind, store in zip(kinds, stores, strict=False)}
        self._stores, self.capacity = stores, capacity
        self.planes = [next(layers[kind]) for kind in self._kinds]

    def _copy(self, old: int, new: int) -> None:
        for store in self._stores:
            store[:, new] = store[:, old]
