"""Rates that live in a plain list, for optimizers that keep none of their own."""

from collections.abc import Sequence

from neutral_train.backend.contracts import Rates


class ListedRates(Rates):
    def __init__(self, native: object, rates: Sequence[float]) -> None:
        self.native = native
        self._rates = list(rates)

    def get_rates(self) -> list[float]:
        return list(self._rates)

    def set_rates(self, rates: Sequence[float]) -> None:
        self._rates = list(rates)
