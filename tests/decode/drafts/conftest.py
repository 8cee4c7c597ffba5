import pytest
import torch

from vllm_rocm._transformers.generate.trials import Trials


@pytest.fixture
def drafted(monkeypatch):
    """Each draft's text so far, with the number of drafts in it, and its logits."""
    found = []
    choose = Trials._choose_draft

    def watched(self, earlier, logits):
        found.append((torch.cat([self._reply.sequences, *earlier], 1).cpu(), len(earlier), logits.float().cpu()))
        return choose(self, earlier, logits)

    monkeypatch.setattr(Trials, "_choose_draft", watched)
    return found
