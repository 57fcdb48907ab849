"""Whatever the call and the GPU, an attention plan is one that the kernels can run, and that precompiling covers."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dqgemm.attention.cuda import variants
from dqgemm.attention.cuda.plan import OPEN, Shape, plan
from dqgemm.attention.cuda.tiles import WIDEST_FOR_ONE_WARP, HopperTile, Mode
from dqgemm.runtime import typical_device

HEAD_SIZES = [*range(32, 257, 32), 288, 576]
VARIANTS = list(variants.variants([torch.bfloat16], HEAD_SIZES, [16, 8, 4]))
RUNNABLE = [v for v in VARIANTS if v.mode <= Mode.GENERAL or v.key_features <= WIDEST_FOR_ONE_WARP]
ARCHS = ["sm_80", "sm_86", "sm_90a", "sm_120"]
LISTED = {arch: set(variants.kernels(arch, [torch.bfloat16], HEAD_SIZES, [16, 8, 4])) for arch in ARCHS}


@st.composite
def shapes(draw):
    variant, batch = draw(st.sampled_from(RUNNABLE)), draw(st.integers(1, 600))
    group, queries = draw(st.sampled_from([1, 4, 7, 128, 300])), draw(st.integers(1, 4) | st.integers(1, 20000))
    packed = draw(st.sampled_from([0, queries + batch]))
    side = st.sampled_from([OPEN, 0, 100])
    fixed = variant.mode <= Mode.GENERAL and not packed and draw(st.booleans())
    return Shape(
        *(variant, batch, group * draw(st.integers(1, 8)), group, queries, packed, draw(st.integers(0, 200_000))),
        *(draw(side), draw(side), not variant.paged or draw(st.booleans()), draw(st.booleans())),
        *(draw(st.sampled_from([0, 1, 5, 128])), fixed),
    )


@settings(max_examples=400)
@given(shapes(), st.sampled_from(ARCHS))
def test_plans_can_run(shape, arch):
    device = typical_device(arch)
    chosen = plan(shape, device)
    tile = chosen.tile
    assert variants.attention_kernel(chosen.variant, tile) in LISTED[arch]
    assert tile.shared_bytes(chosen.variant) <= device.shared_per_block
    assert shape.group % chosen.pack == 0 and chosen.pack <= tile.rows
    assert chosen.token_tiles * (tile.rows // chosen.pack) >= (shape.packed_queries or shape.max_queries)
    assert not isinstance(tile, HopperTile) or (arch == "sm_90a" and shape.mappable)
    assert chosen.most_splits <= (shape.most_splits or 128)
    if chosen.cluster > 1:
        assert arch == "sm_90a" and tile.whole_step and shape.max_queries == 1 and not chosen.slots
        assert chosen.cluster == chosen.most_splits and chosen.cluster in (2, 4, 8)
    if chosen.slots:
        assert tile.splits
        assert chosen.slots >= min(shape.batch * chosen.most_splits, shape.batch + (chosen.split_target or OPEN))
