"""A bounded cache. `functools.lru_cache` would tie its owner into a cycle, and so delay freeing a device."""

import contextlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class LruCache(Generic[_Key, _Value]):
    """Threads may share it without a lock, at the price of a needless miss now and then."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._entries = capacity, OrderedDict[_Key, _Value]()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: _Key) -> _Value | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def __setitem__(self, key: _Key, value: _Value) -> None:
        self._entries[key] = value
        if len(self._entries) > self._capacity:
            with contextlib.suppress(KeyError):
                self._entries.popitem(last=False)
