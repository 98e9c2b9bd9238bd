"""The threshold codec. A message is bytes: signed indices or a 2-bit map, whichever is smaller.

Its length tells which, since indices are used only when they are shorter than the map.
"""

import torch


def quantize(residual: torch.Tensor, threshold: float) -> torch.Tensor:
    """int8 signs of the values that reach the threshold. Each of them loses one threshold, in place."""
    signs = (residual >= threshold).to(torch.int8) - (residual <= -threshold).to(torch.int8)
    residual.sub_(signs, alpha=threshold)
    return signs


def encode(signs: torch.Tensor, count: int) -> torch.Tensor:
    """`count` is the number of signs that are not 0."""
    size, dtype = len(signs), _index_dtype(len(signs))
    if count * dtype.itemsize < _map_bytes(size):
        (indices,) = signs.nonzero(as_tuple=True)
        return ((indices + 1) * signs[indices]).to(dtype).view(torch.uint8)  # from 1, as 0 has no sign
    # A byte holds one sign from each quarter, so that all the work is on contiguous rows.
    codes = torch.nn.functional.pad(signs + 1, (0, -size % 4), value=1).view(torch.uint8).view(4, -1)
    return codes[0] | codes[1] << 2 | codes[2] << 4 | codes[3] << 6


def add_decoded(total: torch.Tensor, message: torch.Tensor, amount: float) -> None:
    """Add `amount`, with the message's signs, to `total`."""
    size = len(total)
    if len(message) == _map_bytes(size):
        codes = torch.cat([message >> shift & 3 for shift in (0, 2, 4, 6)])
        total.add_(codes[:size].view(torch.int8) - 1, alpha=amount)
    elif len(message):
        signed = message.clone().view(_index_dtype(size))  # a slice of bytes may not be aligned
        # No index comes twice, so the sum is the same on every device.
        total.index_add_(0, signed.abs() - 1, signed.sign().to(total.dtype) * amount)


def _map_bytes(size: int) -> int:
    return -(-size // 4)


def _index_dtype(size: int) -> torch.dtype:
    return torch.int32 if size < 2**31 else torch.int64
