"""Seeded random cases over all the options. A test is one kernel variant, since each takes seconds to compile."""

from functools import partial

import pytest

from tests.attention.cases import Decode, Prefill, Variant, sweep
from tests.attention.tensors import BF16, F16, F32

PREFILL = [
    Variant(F16, 32),
    Variant(BF16, 64),
    Variant(F16, 96),
    Variant(BF16, 128),
    Variant(F16, 128),
    Variant(BF16, 160),
    Variant(F16, 192),
    Variant(BF16, 192, value_features=128),
    Variant(F16, 224),
    Variant(BF16, 256),
    Variant(F16, 64, "general"),
    Variant(BF16, 128, "general"),
    Variant(F16, 256, "general"),
    Variant(BF16, 64, "dropout"),
    Variant(F16, 160, "dropout"),
    Variant(F16, 128, "dropout", paged=True),
    Variant(BF16, 64, paged=True),
    Variant(F16, 128, paged=True),
    Variant(BF16, 96, "general", paged=True),
    Variant(F16, 256, paged=True),
    Variant(BF16, 64, bits=8),
    Variant(F16, 128, paged=True, bits=8),
    Variant(BF16, 128, paged=True, bits=4),
    Variant(F16, 96, "general", bits=4),
    Variant(BF16, 128, paged=True, bits=4, rotated=True),
    Variant(F16, 96, "general", bits=4, rotated=True),
    Variant(F16, 128, paged=True, bits=8, rotated=True),
    Variant(BF16, 512),
    Variant(F16, 512, "general", paged=True),
    Variant(BF16, 320, paged=True),
]

# Many queries go to the prefill kernels, so these repeat PREFILL's variants where they can.
DECODE = [
    *(variant for variant in PREFILL if variant.scores != "dropout"),
    Variant(BF16, 256, paged=True, bits=8),
    Variant(F16, 32, paged=True, bits=4),
    Variant(BF16, 192, paged=True, bits=4),
    Variant(BF16, 256, paged=True, bits=4, rotated=True),
    Variant(BF16, 192, paged=True, bits=8, value_features=128),
    Variant(BF16, 576, paged=True, value_features=512),
    Variant(F16, 576, "general", value_features=512),
    Variant(F16, 288, paged=True, value_features=256),
]

# The CPU has one code path for all head sizes.
CPU = [
    Variant(F32, 32),
    Variant(F32, 32, "general"),
    Variant(F32, 32, "general", paged=True),
    Variant(BF16, 64, paged=True, bits=4),
    Variant(F16, 32, "general", bits=8),
    Variant(F16, 64, bits=4, rotated=True),
]


@pytest.mark.parametrize(
    "variant", [*CPU, Variant(F16, 32, "dropout"), Variant(BF16, 192, value_features=128)], ids=str
)
def test_prefill_on_cpu(variant):
    sweep(Prefill, variant, "cpu", count=12, longest=300)


@pytest.mark.parametrize("variant", CPU, ids=str)
def test_decode_on_cpu(variant):
    sweep(Decode, variant, "cpu", count=25, longest=300)


def test_latent_decode_on_cpu():
    sweep(Decode, Variant(BF16, 288, paged=True, value_features=256), "cpu", count=4, longest=100)


@pytest.mark.parametrize("kind", [Prefill, Decode])
def test_the_widest_head_on_cpu(kind):
    sweep(kind, Variant(BF16, 512, paged=True), "cpu", count=2, longest=100)


@pytest.mark.parametrize("variant", PREFILL, ids=str)
def test_prefill(variant, family):
    sweep(Prefill, variant, "cuda", count=16, longest=1500)


@pytest.mark.parametrize("variant", DECODE, ids=str)
def test_decode(variant, family):
    sweep(Decode, variant, "cuda", count=20, longest=1500)


class Step(Decode):
    """A generation step, which one launch appends, rotates, attends and, for a short context, merges."""

    def __init__(self, *arguments, group):
        self.fixed = {"group": group, "queries": 1, "appended": 1, "num_splits": 0}
        super().__init__(*arguments)

    def choose(self, name, *values):
        return super().choose(name, *([self.fixed[name]] if name in self.fixed else values))

    def maybe(self, name, chance=0.4):
        return super().maybe(name, {"decode_attention": 0, "rotary": 0.9}.get(name, chance))


@pytest.mark.parametrize("variant", [v for v in DECODE if v.paged and v.features <= 256], ids=str)
@pytest.mark.parametrize(("group", "longest"), [(4, 1100), (16, 4000)])
def test_steps(variant, group, longest, family):
    sweep(partial(Step, group=group), variant, "cuda", count=6, longest=longest)


class Paired(Decode):
    """Few rows of queries over adjacent int4 heads, so that a tile takes two KV heads."""

    def choose(self, name, *values):
        narrowed = {"kv_heads": (2, 4, 6), "layout": ("contiguous",), "group": (1, 2, 3, 4), "queries": (1, 1, 1, 2, 4)}
        return super().choose(name, *narrowed.get(name, values))


@pytest.mark.parametrize(
    "variant", [Variant(BF16, 128, paged=True, bits=4, rotated=True), Variant(F16, 128, "general", bits=4)], ids=str
)
def test_pairs_of_kv_heads(variant, family, monkeypatch):
    monkeypatch.setattr("dqgemm.attention.cuda.plan.UNPAIRED_PER_SM", 0)
    sweep(Paired, variant, "cuda", count=40, longest=2500)
