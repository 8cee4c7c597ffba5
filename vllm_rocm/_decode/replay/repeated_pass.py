"""A pass that is started again and again on the same memory."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from vllm_rocm._decode.replay.replayer import PassFunction, QueuedPass, RecordedPass, Replayer


class RepeatedPass:
    """It keeps its list of launches, since finding that takes as long as a small model's step."""

    def __init__(
        self, replayer: Replayer, key: Hashable, inputs: Sequence[Tensor], late: Sequence[Tensor] = ()
    ) -> None:
        """The `late` ones of the inputs may be filled while the launches before their first use run."""
        self._replayer = replayer
        self._key = key
        self._inputs = inputs
        self._late = {number for number, tensor in enumerate(inputs) if any(tensor is each for each in late)}
        self._recorded: RecordedPass | None = None
        self._address = 0

    def record(self) -> bool:
        """Returns whether the pass will start in one call. Otherwise it runs Python, and may fail half way."""
        if self._recorded is None or self._address != self._replayer.address:
            self._recorded = self._replayer.recorded(self._key, self._inputs, self._late)
            self._address = self._replayer.address
        return self._recorded is not None

    def start(self, function: PassFunction, fill_late: Callable[[], None] = lambda: None) -> QueuedPass:
        """`record` comes first. `function` is the pass as it is written."""
        if self._recorded is None:
            fill_late()
            return self._replayer.run(self._key, function, self._inputs)
        self._recorded.start_early()
        fill_late()
        return self._recorded.start()

    def make_graph_if_due(self) -> None:
        if self._recorded is not None:
            self._recorded.make_graph_if_due()
