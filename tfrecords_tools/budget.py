"""A limit on the memory that threads hold together."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    """A number of bytes that threads reserve in turn. A request for more than all of them runs alone."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._turn = threading.Lock()  # Small requests cannot overtake a large one that is waiting.
        self._released = threading.Condition()

    @contextmanager
    def reserve(self, amount: int) -> Iterator[None]:
        """Wait until `amount` is free, and hold it. A thread must not reserve twice from one budget."""
        amount = min(amount, self._total)
        with self._turn, self._released:
            self._released.wait_for(lambda: self._free >= amount)
            self._free -= amount
        try:
            yield
        finally:
            with self._released:
                self._free += amount
                self._released.notify()
