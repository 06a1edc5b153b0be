# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The CRC-32 of a zip record, put together from pieces that different ranks have read.

The CRC is linear: that of a record is the XOR of one term for each piece and one for the record's size. Zeros add
nothing, so nobody needs to read padding.
"""

import functools
import zlib
from collections.abc import Iterable

_POLYNOMIAL, _ONES = 0xEDB88320, 0xFFFFFFFF


def extend(remainder: int, data: memoryview) -> int:
    """The remainder of a piece that goes on with `data`. An empty piece has 0."""
    return zlib.crc32(data, remainder ^ _ONES) ^ _ONES


def term(pieces: Iterable[tuple[int, int]], size: int) -> int:
    """For pieces, each given as its end and its remainder, of a record of `size` bytes."""
    total = position = 0
    for end, remainder in sorted([*pieces, (size, 0)]):
        total, position = _multiply(total, _zeros(end - position)) ^ remainder, end
    return total


def of_zeros(size: int) -> int:
    """The CRC-32 of that many zero bytes."""
    return _multiply(_ONES, _zeros(size)) ^ _ONES


@functools.lru_cache(maxsize=4096)
def _zeros(count: int) -> int:
    """The factor by which that many more bytes move a remainder. The top bit is the polynomial 1."""
    if count < 2:
        return 1 << (31 - 8 * count)
    return _multiply(_zeros(count // 2), _zeros(count - count // 2))


def _multiply(left: int, right: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= right * (left >> bit & 1)
        right = right >> 1 ^ _POLYNOMIAL * (right & 1)
    return product
