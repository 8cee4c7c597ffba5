"""A fixed model of what a pass costs, in plain steps. It reads no clock, so a call's bits never depend on one."""

from typing import Any

from vllm_rocm._decode.blocks.mlp import MoeMlp
from vllm_rocm._decode.forward import Decoder, found_in, tensors_in
from vllm_rocm._runtime.cards import card_of

_LAYER_BYTES = 32 << 20  # A layer's launches take about as long as reading so many bytes.
_PASS = 0.08  # The host's wait, and the work that a plain step hides behind the next.
_MATRIX_ROW = 0.02  # Each further row, on a card with matrix instructions and on one without.
_DOT_ROW = 0.06
_MATRIX_ROWS = 8  # Rows beyond these need more matrix instructions, and cost as much again.


def _bytes_of(values: tuple[Any, ...]) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(values))


class Costs:
    def __init__(self, decoder: Decoder) -> None:
        self._step_bytes = _step_bytes(decoder, decoder.head.rows)
        self._row = _MATRIX_ROW if card_of(decoder.like).arch.has_matrix else _DOT_ROW
        # Each further row may choose other experts.
        self._row += sum(map(_routed_bytes, found_in(decoder.layers, MoeMlp))) / self._step_bytes

    def of_a_trial(self, sequences: int, drafts: int) -> float:
        return _PASS + self._of_rows(sequences * (drafts + 1)) / self._of_rows(sequences)

    def of_a_draft(self, drafter: Decoder, vocabulary: int) -> float:
        return _step_bytes(drafter, vocabulary) / self._step_bytes

    def _of_rows(self, rows: int) -> float:
        return 1 + self._row * (rows - 1) + _MATRIX_ROW * max(rows - _MATRIX_ROWS, 0)


def _routed_bytes(mlp: MoeMlp) -> float:
    return _bytes_of(mlp.experts) * mlp.routing.top_k / len(mlp.router)


def _step_bytes(decoder: Decoder, vocabulary: int) -> float:
    total = _bytes_of((decoder.layers, decoder.stem)) + _bytes_of(decoder.head) * vocabulary / decoder.head.rows
    total += _LAYER_BYTES * len(decoder.layers)
    for moe in found_in(decoder.layers, MoeMlp):
        total += _routed_bytes(moe) - _bytes_of((moe.experts, moe.shared_among_routed))
    return total
