"""Whatever the call and the GPU, an attention plan is one that the kernels can run, and that precompiling covers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dqgemm.attention.cuda import variants
from dqgemm.attention.cuda.plan import OPEN, Workload, plan
from dqgemm.attention.cuda.tiles import WIDEST_FOR_ONE_WARP, HopperTile, Mode, Variant
from dqgemm.runtime import typical_device

HEAD_SIZES = [*range(32, 257, 32), 288, 448, 512, 576]
VARIANTS = list(variants.variants([torch.bfloat16], HEAD_SIZES, [16, 8, 4]))
RUNNABLE = [v for v in VARIANTS if v.mode <= Mode.GENERAL or v.key_features <= WIDEST_FOR_ONE_WARP]
ARCHS = ["sm_80", "sm_86", "sm_90a", "sm_120"]
LISTED = {arch: set(variants.kernels(arch, [torch.bfloat16], HEAD_SIZES, [16, 8, 4])) for arch in ARCHS}


@st.composite
def workloads(draw):
    variant, batch = draw(st.sampled_from(RUNNABLE)), draw(st.integers(1, 600))
    group, queries = draw(st.sampled_from([1, 4, 7, 128, 300])), draw(st.integers(1, 4) | st.integers(1, 20000))
    packed = draw(st.sampled_from([0, queries + batch]))
    side = st.sampled_from([OPEN, 0, 100])
    fixed = variant.mode <= Mode.GENERAL and not packed and draw(st.booleans())
    kv_heads = draw(st.integers(1, 8))
    return Workload(
        variant=variant,
        batch=batch,
        heads=group * kv_heads,
        group=group,
        max_queries=queries,
        packed_queries=packed,
        max_keys=draw(st.integers(0, 200_000)),
        left=draw(side),
        right=draw(side),
        mappable=not variant.paged or draw(st.booleans()),
        paired=kv_heads % 2 == 0 and draw(st.booleans()),
        ragged=draw(st.booleans()),
        most_splits=draw(st.sampled_from([0, 1, 5, 128])),
        fixed_splits=fixed,
    )


@settings(max_examples=400)
@given(workloads(), st.sampled_from(ARCHS))
def test_plans_can_run(workload, arch):
    device = typical_device(arch)
    chosen = plan(workload, device)
    tile = chosen.tile
    assert variants.attention_kernel(chosen.variant, tile) in LISTED[arch]
    assert tile.shared_bytes(chosen.variant) <= device.shared_per_block
    kv_heads = getattr(tile, "kv_heads", 1)
    assert kv_heads * workload.group % chosen.pack == 0 and chosen.pack <= tile.rows
    assert kv_heads == 1 or (workload.paired and chosen.pack == kv_heads * workload.group)
    assert chosen.token_tiles * (tile.rows // chosen.pack) >= (workload.packed_queries or workload.max_queries)
    assert not isinstance(tile, HopperTile) or (arch == "sm_90a" and workload.mappable)
    assert chosen.most_splits <= (workload.most_splits or 128)
    if chosen.cluster > 1:
        assert arch == "sm_90a" and tile.whole_step and workload.max_queries == 1 and not chosen.slots
        assert chosen.cluster == chosen.most_splits and chosen.cluster in (2, 4, 8)
    if chosen.slots:
        assert tile.splits
        assert chosen.slots >= min(workload.batch * chosen.most_splits, workload.batch + (chosen.split_target or OPEN))


@pytest.mark.parametrize(("batch", "cluster"), [(1, 8), (4, 4), (7, 4), (8, 2), (16, 2)])
def test_large_clusters_leave_some_room(batch, cluster):
    workload = Workload(Variant(torch.bfloat16, 128, 128), batch, 32, 4, 1, 0, 1024, ragged=True)
    assert plan(workload, typical_device("sm_90a")).cluster == cluster


def test_a_wide_prefill_that_fills_the_gpu_is_not_split():
    workload = Workload(Variant(torch.bfloat16, 512, 512), 64, 16, 8, 256, 0, max_keys=4096, ragged=True)
    assert plan(workload, typical_device("sm_90a")).slots == 0
