"""Runs a short plan in its caller's thread, if that has proved quicker than waking the others.

No result depends on the number of threads, so only the time changes.
"""

_SHORT_SECONDS = 200e-6
_LOSSES_ALLOWED, _RUNS_BETWEEN_TRIES = 3, 512


class ThreadChoice:
    def __init__(self) -> None:
        self.is_alone, self._shared_seconds = False, _SHORT_SECONDS
        self._runs_left = _LOSSES_ALLOWED  # before the other way is taken

    def note(self, seconds: float) -> None:
        """Of the run that has just ended."""
        if not self.is_alone:
            is_latest = self._runs_left < _LOSSES_ALLOWED  # a best time of long ago is no fair rival
            self._shared_seconds = min(self._shared_seconds, seconds) if is_latest else seconds
            self._runs_left -= 1
            if self._runs_left <= 0 and self._shared_seconds < _SHORT_SECONDS:
                self.is_alone, self._runs_left = True, _LOSSES_ALLOWED
        elif seconds <= self._shared_seconds:
            self._runs_left = _LOSSES_ALLOWED
        elif self._runs_left > 1:
            self._runs_left -= 1
        else:
            self.is_alone, self._runs_left = False, _RUNS_BETWEEN_TRIES
