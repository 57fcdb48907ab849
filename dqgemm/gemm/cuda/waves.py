"""How the persistent kernel deals out its tiles; csrc/kernels/gemm/tile_schedule.cuh follows it."""

import functools

from dqgemm.gemm.cuda.arguments import Waves
from dqgemm.runtime import ceil_div

# A narrow piece loads and dequantizes as much as a wide one, so it takes at least the time of this many units.
NARROWEST = 2.2

Pieces = tuple[int, ...]  # their widths, in units


@functools.lru_cache(maxsize=4096)
def deal(clusters: int, tile_units: int, channel_tiles: int, units: int) -> tuple[Waves, set[Pieces]]:
    """The deal whose slowest cluster ends first, and the different shares of the last wave that clusters get in it.

    Equal shares can straddle tiles and fall into slow slivers, so full and ragged tiles may also be dealt out apart.
    """
    token_tiles, ragged_units = divmod(units, tile_units)
    whole_waves, left_over = divmod(token_tiles * channel_tiles, clusters)
    full, ragged = [tile_units] * left_over, [ragged_units] * channel_tiles

    def waves(early_workers: int, early_share: int, early_units: int, late_share: int) -> Waves:
        return Waves(
            workers=clusters,
            token_tiles=token_tiles,
            whole_tiles=whole_waves * clusters,
            left_over_units=sum(full),
            ragged_units=ragged_units,
            early_workers=early_workers,
            early_share=early_share,
            early_units=early_units,
            late_share=late_share,
        )

    total = sum(full) + sum(ragged)
    even = ceil_div(total, clusters)
    deals = [(waves(clusters, even, total, 0), _cut(full + ragged, even))]
    for share in range(1, 2 * tile_units + 1):
        early = ceil_div(sum(full), share)
        if early + bool(ragged_units) > clusters:
            continue
        least = ceil_div(sum(ragged), max(clusters - early, 1))
        for late in {least, ceil_div(least, ragged_units or 1) * ragged_units}:
            deals.append((waves(early, share, sum(full), late), _cut(full, share) | _cut(ragged, late)))
    return min(deals, key=lambda deal: max(sum(max(width, NARROWEST) for width in pieces) for pieces in deal[1]))


def _cut(widths: list[int], share: int) -> set[Pieces]:
    """Consecutive shares of these tiles. A share is cut wherever a tile ends."""
    shares: list[list[int]] = [[]]
    for width in widths:
        while width:
            if sum(shares[-1]) == share:
                shares.append([])
            shares[-1].append(min(width, share - sum(shares[-1])))
            width -= shares[-1][-1]
    return set(map(tuple, shares))
