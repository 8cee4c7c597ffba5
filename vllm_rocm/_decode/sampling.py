"""Top-p, the random draw and the greedy choice, in forms that use the whole card.

torch's softmax and reductions give a row of the vocabulary to one workgroup, and transformers runs several a token.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_SCAN_WIDTH = 1024
_MOST_CANDIDATES = 128


class SamplingError(RuntimeError):
    """The scores give no distribution. transformers raises a RuntimeError then too."""


def keep_top(scores: Tensor, top_k: int | None, top_p: float, min_kept: int) -> Tensor:
    """Keeps the `top_k` best scores with their ties, and of those the best that hold `top_p` of the probability."""
    ascending, tokens = scores.sort(-1)
    if top_k is not None and top_k < scores.shape[-1]:
        ascending.masked_fill_(ascending < ascending[:, -top_k, None], -math.inf)
    mass = _running_sums((ascending - ascending[:, -1:]).exp_())
    dropped = mass <= (1 - top_p) * mass[:, -1:]
    dropped[:, -min_kept:] = False
    return torch.empty_like(scores).scatter_(1, tokens, ascending.masked_fill_(dropped, -math.inf))


def _running_sums(rows: Tensor) -> Tensor:
    """torch spreads a scan over the card only for a single row, or for many."""
    if len(rows) == 1:
        return rows.cumsum(-1)
    width = rows.shape[1]
    pieces = torch.nn.functional.pad(rows, (-width % _SCAN_WIDTH, 0)).unflatten(1, (-1, _SCAN_WIDTH)).cumsum(-1)
    pieces[:, 1:] += pieces[:, :-1, -1:].cumsum(1)
    return pieces.flatten(1)[:, -width:]


def noise_of(shape: Sequence[int], device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """It takes from the generator what `torch.multinomial` does, so a seed gives the same tokens."""
    return torch.empty(shape, dtype=torch.float32, device=device).exponential_(generator=generator).log_()


def draw(scores: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Draws from each row's softmax. Returns the tokens, and for each a value that is finite if its row is valid."""
    noise = torch.empty_like(scores).exponential_().log_() if noise is None else noise
    _, best = best_of(scores)  # Beside large scores, the noise would be rounded away.
    return best_of((scores - best).sub_(noise))


def quick_draw(logits: Tensor, noise: Tensor, temperature: float, top_k: int | None, top_p: float | None) -> Tensor:
    """For drafts: nearly `keep_top` and `draw`, in a few launches. It looks at only the best tokens, and skips ties."""
    if top_k is None and top_p is None:
        return torch.sub(logits, noise[:, : logits.shape[1]], alpha=temperature).argmax(1, keepdim=True)
    best, tokens = logits.topk(min(top_k or _MOST_CANDIDATES, logits.shape[1]))
    scores = torch.sub(best, noise.gather(1, tokens), alpha=temperature)
    if top_p is not None:
        mass = torch.softmax(best.float() / temperature, 1).cumsum(1)
        scores[:, 1:].masked_fill_(mass[:, :-1] >= top_p, -math.inf)
    return tokens.gather(1, scores.argmax(1, keepdim=True))


def best_of(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The place of each row's first maximum, and its value."""
    width = math.gcd(scores.shape[1], _SCAN_WIDTH)
    maxima, places = scores.unflatten(1, (-1, width)).max(-1)
    best, pieces = maxima.max(-1, keepdim=True)
    return places.gather(1, pieces).add_(pieces, alpha=width)[:, 0], best
