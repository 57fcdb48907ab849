"""Predicts a plan's time. Only the ranking matters; `python -m bench.fit` fits the constants to sweeps."""

import json
import math
from pathlib import Path

from dqgemm.gemm.cuda.problem import Encoding, Gemm
from dqgemm.gemm.cuda.tile import RESERVED_SHARED, Constants, GemmPlan
from dqgemm.quant.layout import CHUNK_COLUMNS, PANEL_ROWS
from dqgemm.runtime import Device, ceil_div

CONSTANTS_FILE = Path(__file__).with_name("cost.json")
CONSTANTS: dict[str, dict[str, float]] = json.loads(CONSTANTS_FILE.read_bytes())  # for each family


def microseconds(gemm: Gemm, plan: GemmPlan, device: Device, constants: Constants | None = None) -> float:
    return plan.tile.microseconds(gemm, plan.splits, plan.stages, device, constants or CONSTANTS[plan.tile.family])


def slowest(softness: float, *limits: float) -> float:
    """A soft maximum: limits that nearly bind still get in each other's way."""
    return sum(limit**softness for limit in limits) ** (1 / softness)


def weight_megabytes(gemm: Gemm) -> float:
    return gemm.format.panels * gemm.encoding.panel_bytes(gemm.chunks) / 1e6


def byte_chunk(encoding: Encoding, tokens: int, c: Constants) -> float:
    """What one chunk of one panel costs an SM with 8-bit activations.

    8-bit codes need almost no decoding, and FP4 codes the most, because they are scaled too.
    """
    codec = encoding.codec
    decode = c["byte_decode"] * (codec.bits == 4) + c["byte_scale"] * codec.scales_exactly
    return decode + tokens * (c["byte_multiply"] + c["byte_add"] * (codec.scale_span == CHUNK_COLUMNS))


def random_routing(gemm: Gemm) -> tuple[float, list[float]]:
    """How many experts are expected to get tokens, and typical numbers of tokens for one of them."""
    busy = gemm.experts * (1 - (1 - 1 / gemm.experts) ** gemm.tokens)
    mean = gemm.tokens / busy
    spread = math.sqrt(max(mean - 1, 0))
    return busy, [max(1, mean + z * spread) for z in (-1, 0, 1, 2)]


def _busy_experts_and_tiles(gemm: Gemm, tile_tokens: int) -> tuple[float, float]:
    if not gemm.experts:
        return 1, ceil_div(gemm.tokens, tile_tokens)
    busy, counts = random_routing(gemm)
    return busy, busy * sum(math.ceil(count / tile_tokens) for count in counts) / len(counts)


def tiled_microseconds(gemm: Gemm, plan: GemmPlan, device: Device, c: Constants) -> float:
    """For the families that give each tile blocks of its own."""
    tile, splits, stages = plan
    encoding, tokens = gemm.encoding, tile.most_tokens(gemm)
    experts, token_tiles = _busy_experts_and_tiles(gemm, tile.tokens)
    blocks = tile.channel_tiles(gemm) * token_tiles * splits
    steps, step_bytes = ceil_div(tile.steps(gemm), splits), tile.weight_bytes(encoding)
    chunks = steps * tile.chunks * tile.rows // PANEL_ROWS  # of one panel each, in a block

    # How the blocks fall on the SMs. One with room to spare may be dealt more than its share, while others idle.
    usable_sms = tile.usable_sms(splits, device)
    clustered, share = usable_sms < device.sm_count, blocks / usable_sms
    room = device.shared_per_sm // (tile.shared_bytes(encoding, gemm.gated, stages) + RESERVED_SHARED)
    per_sm, resident = math.ceil(share), min(room, tile.resident)
    waves = ceil_div(per_sm, resident)
    crowding = (resident > per_sm) * (c["crowding"] + c["cluster_crowding"] * clustered)
    load = per_sm + crowding - (per_sm > 1) * (per_sm - share) * c["evening"] / (1 + c["evening"])

    # What a chunk costs an SM whose teams keep it busy, and how long one team takes over it.
    scaled = not tile.scale_sums and encoding.codec.record_span > 0
    per_step = 1 / (tile.team_rows * tile.team_chunks)
    issue = c["step"] * per_step + tile.tokens * c["read_x"] / tile.team_rows
    if encoding.is_rounded:
        issue += byte_chunk(encoding, tile.tokens, c)
    else:
        decode = c["dequantize"] + c["scale"] * scaled + c["int8"] * (encoding.codec.bits == 8)
        issue += decode + tile.tokens * c["multiply"]
    delay = c["team"] + c["team_scale"] * scaled + c["team_step"] * per_step + c["team_token"] * tile.tokens
    compute = slowest(c["overlap"], load * chunks * issue, waves * chunks / tile.teams * delay)

    # Bandwidth is lost to short runs of bytes, to too many waiting requests, and to a short last wave.
    in_flight = min(per_sm, resident) * stages * step_bytes / 1e6
    idle = (waves > 1) * (1 - share / (waves * resident))
    losses = c["queueing"] * in_flight + c["short_runs"] / (tile.chunks * encoding.codec.bits) + c["last_wave"] * idle
    x_rows = tile.chunks * tokens * encoding.input.itemsize / 2
    block_megabytes = steps * (step_bytes + c["x_share"] * x_rows) / 1e6
    loading = slowest(
        c["softness"],
        experts * weight_megabytes(gemm) * c["memory"] * (1 + losses),
        blocks * steps * (step_bytes + c["x_l2"] * x_rows) / 1e6 * c["l2"],
        load * block_megabytes * c["sm_memory"],
        waves * steps / max(stages - 1, 1) * c["latency"],
    )

    outputs = tile.rows * (c["partials"] * tile.teams_k * tile.tokens + c["store"] * tokens / splits)
    ends = c["wave"] + c["first_stage"] * tile.stage_bytes(encoding) / 1e6 + outputs
    sums = tile.rows * (c["split_sums"] * tokens + c["split_wide"] * max(tokens - 64, 0)) * per_sm
    exchange = (splits > 1) * (c["split"] + c["split_each"] * splits + sums)
    in_the_way = c["alone"] * (resident <= per_sm) + c["full"] * (room <= per_sm)  # of the next kernel's blocks
    start = c["launch"] + in_the_way + c["deep"] * in_flight
    return start + slowest(c["hiding"], compute, loading) + waves * ends + exchange
