"""The random numbers of coming draws. A draft and the model's own choice share them, so they agree more often.

They come from a copy of torch's generator. The generator itself moves only as tokens are kept, and as it would have
without drafts.
"""

import torch
from torch import Tensor

from vllm_rocm._decode.sampling import noise_of


class NoiseAhead:
    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        self._shape = shape
        self._device = device
        self._copy = torch.Generator(device)
        self._ahead: list[tuple[Tensor, Tensor]] = []  # Each draw's noise, and the generator's state after it.
        self._used: list[Tensor] = []  # The same states, of draws that the generator has yet to make.
        self._expected = self._state()
        self._copy.set_state(self._expected)

    def __getitem__(self, index: int) -> Tensor:
        self.draw_ahead(index + 1)
        return self._ahead[index][0]

    def draw_ahead(self, count: int) -> None:
        while len(self._ahead) < count:
            self._ahead.append((noise_of(self._shape, self._device, self._copy), self._copy.get_state()))

    def use(self, count: int) -> None:
        self._used += (state for _, state in self._ahead[:count])
        del self._ahead[:count]

    def catch_up(self) -> None:
        """Makes the generator follow. It draws again, since setting its state would repeat another thread's numbers."""
        if self._used:
            for _ in self._used:
                torch.empty(self._shape, dtype=torch.float32, device=self._device).exponential_()
            self._expected = self._used[-1]
            self._used = []
            self.is_still_ahead()

    def is_still_ahead(self) -> bool:
        """False if someone else has drawn. It then starts again from where they left off."""
        state = self._state()
        if torch.equal(state, self._expected):
            return True
        self._expected = state
        self._copy.set_state(state)
        self._ahead = []
        return False

    def _state(self) -> Tensor:
        return torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else torch.get_rng_state()
