"""Runs a short plan in its caller's thread, if that has proved quicker than waking the others.

No result depends on the number of threads, so only the time changes.
"""

import math

_SHORT_SECONDS = 200e-6
_TRIES = 8  # of each way, since the first runs are cold


class ThreadChoice:
    def __init__(self) -> None:
        self.is_alone, self._runs, self._least = False, 0, {False: math.inf, True: math.inf}

    def note(self, seconds: float) -> None:
        """Of the run that has just ended."""
        if self._runs < 2 * _TRIES:
            self._least[self.is_alone] = min(self._least[self.is_alone], seconds)
            self._runs += 1
            if self._runs == _TRIES:
                self.is_alone = self._least[False] < _SHORT_SECONDS
            elif self._runs == 2 * _TRIES:
                self.is_alone = self._least[True] < self._least[False]
