# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shares the queries of a sequence so that all parts have as much attention to compute, and few tokens move."""

import itertools

import torch

# A part is then within about 1/16 of the mean, even if one part starts with all the work.
_BLOCKS_PER_PART = 16
_TOLERANCE = 1.02

Span = tuple[int, int]


def share_queries(cost_S: torch.Tensor, parts: int) -> list[list[Span]]:
    """The spans of each part, in order. It starts with its own 1/`parts` of the tokens, and keeps at least one."""
    length = len(cost_S) // parts
    starts = range(0, length, -(-length // (_BLOCKS_PER_PART * parts)))
    edges = [part * length + start for part in range(parts) for start in starts] + [len(cost_S)]
    costs = torch.nn.functional.pad(cost_S.cumsum(0), (1, 0))[edges].diff().tolist()
    owners = [block // len(starts) for block in range(len(costs))]
    own_blocks = [range(part * len(starts), (part + 1) * len(starts)) for part in range(parts)]
    loads = [sum(costs[block] for block in blocks) for blocks in own_blocks]
    mean, taker = sum(loads) / parts, loads.index(min(loads))
    for giver in [part for part in range(parts) if loads[part] > _TOLERANCE * mean]:
        # The costliest blocks move the fewest tokens. One taker is filled at a time, so that its blocks adjoin.
        for block in sorted(own_blocks[giver], key=lambda block: (costs[block], block), reverse=True):
            cost = costs[block]
            if loads[taker] + cost / 2 > mean:
                taker = loads.index(min(loads))
            if loads[giver] - cost / 2 > mean and loads[taker] + cost < loads[giver]:
                owners[block] = taker
                loads[giver] -= cost
                loads[taker] += cost
    spans: list[list[Span]] = [[] for _ in range(parts)]
    for owner, run in itertools.groupby(range(len(owners)), owners.__getitem__):
        blocks = list(run)
        spans[owner].append((edges[blocks[0]], edges[blocks[-1] + 1]))
    return spans
