"""A pass that is started again and again on the same memory."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from vllm_rocm._decode.replay.replayer import PassFunction, QueuedPass, RecordedPass, Replayer


class RepeatedPass:
    """It keeps its list of launches, since finding that takes as long as a small model's step."""

    def __init__(self, replayer: Replayer, key: Hashable, inputs: Sequence[Tensor]) -> None:
        self._replayer = replayer
        self._key = key
        self._inputs = inputs
        self._recorded: RecordedPass | None = None
        self._address = 0

    def record(self) -> bool:
        """Returns whether the pass will start in one call. Otherwise it runs Python, and may fail half way."""
        if self._recorded is None or self._address != self._replayer.address:
            self._recorded = self._replayer.recorded(self._key, self._inputs)
            self._address = self._replayer.address
        return self._recorded is not None

    def start(self, function: PassFunction) -> QueuedPass:
        """`record` comes first. `function` is the pass as it is written."""
        if self._recorded is None:
            return self._replayer.run(self._key, function, self._inputs)
        return self._recorded.start()

    def make_graph_if_due(self) -> None:
        if self._recorded is not None:
            self._recorded.make_graph_if_due()
