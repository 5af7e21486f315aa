"""The bound on the work of normalizing schemas, and the error that ends it."""

MAX_STEPS = 1_000_000  # a step takes about a microsecond


class UnenforceableError(Exception):
    """Its message completes "The JSON schema cannot be enforced: ..."."""


class OverBudgetError(Exception):
    pass


class Budget:
    """Counts steps instead of time, so that a busy server refuses no more than an idle one."""

    def __init__(self) -> None:
        self._steps_left = MAX_STEPS
        self._paid_for: set[str] = set()

    def spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise OverBudgetError

    def spend_once(self, name: str, steps: int) -> None:
        """For work whose result is cached."""
        if name not in self._paid_for:
            self._paid_for.add(name)
            self.spend(steps)
