import torch

from tests.support import PRIVATE, before_unmapped_page


def test_the_read_limit_reads_every_byte(backend):
    for at in (0, 4099, 19999):
        data = torch.zeros(20000, dtype=torch.int32, device=backend.device)
        witness = data.new_zeros(1)
        data[at] = 0x5EED1E55
        PRIVATE.read_only(before_unmapped_page(data), witness, 2)
        assert witness.item() == 0x5EED1E55
