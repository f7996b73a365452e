"""Dynamic loss scaling, which keeps fp16 gradients from underflowing."""

_GROW_AFTER_STEPS = 1000
FIRST = 2.0**16
_LARGEST = 2.0**24


class LossScale:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.value = FIRST if enabled else 1.0
        self._good_steps = 0

    def lower(self) -> bool:
        """After an overflow. False if the scale cannot be the cause."""
        if self.value <= 1:
            return False
        self.value, self._good_steps = max(1.0, self.value / 4), 0
        return True

    def count_good_step(self) -> None:
        self._good_steps += 1
        if self.enabled and self._good_steps % _GROW_AFTER_STEPS == 0:
            self.value = min(_LARGEST, self.value * 2)

    def state(self) -> tuple[float, int] | None:
        return (self.value, self._good_steps) if self.enabled else None

    def restore(self, state: tuple[float, int] | None) -> None:
        """With --dtype auto, another machine may have chosen another dtype."""
        if self.enabled and state:
            self.value, self._good_steps = state
