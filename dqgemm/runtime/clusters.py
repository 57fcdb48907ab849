"""How many blocks share a small job, in kernels that can also do it in one."""

from dqgemm.runtime.device import Device

MOST_BLOCKS = 8  # larger clusters are not portable


def cluster_size(device: Device, clusters: int, most: int) -> int:
    """The largest power of two, up to `most`, with which so many clusters run at once. Before Hopper it is 1."""
    if device.capability < 90:
        return 1
    # A cluster lies within one group of SMs, so large ones leave some unused.
    size = max(1, min(most, MOST_BLOCKS, device.sm_count * 3 // 4 // clusters))
    return 1 << (size.bit_length() - 1)
