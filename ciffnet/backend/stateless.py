"""Running layers as a pure function of their variables' values, which is what both engines compile."""

from collections.abc import Sequence

import keras

from ciffnet.layers.base import Tensor


class GivenValues(keras.StatelessScope):
    """A scope in which `variables` have `values`, assignments are only noted, and no other may be read.

    Keras would let another variable through, and a compiler would keep its first value for ever.
    """

    def __init__(self, variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
        super().__init__(list(zip(variables, values, strict=True)), initialize_variables=False)
        self._variables = variables
        self._given = list(map(self.get_current_value, variables))

    def __enter__(self) -> "GivenValues":
        super().__enter__()
        return self

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        if (value := super().get_current_value(variable)) is None:
            raise LookupError(f"A compiled function reads {variable.path}, which is not among its variables.")
        return value

    def changes(self) -> dict[int, Tensor]:
        """The new value of each variable that was assigned to, by its place in `variables`."""
        now = map(self.get_current_value, self._variables)
        return {n: value for n, value in enumerate(now) if value is not self._given[n]}
