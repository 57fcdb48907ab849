"""Random calls of every attention function, with NaN wherever they must not read."""

import random
from itertools import accumulate
from typing import NamedTuple

import pytest
import torch

from dqgemm import attention
from tests.attention.reference import Answer, assert_attends, rotate
from tests.attention.tensors import assert_same_memory, int32, offsets, poisoned, randn, rotary_tables, twin
from tests.shared_memory import poison_shared_memory


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled. Everything else is drawn anew for each case."""

    dtype: torch.dtype
    features: int  # a bucket: the head size is up to 24 smaller
    scores: str = "plain"  # or "general", with a soft cap or ALiBi; or "dropout"
    paged: bool = False
    bits: int = 16
    value_features: int | None = None
    rotated: bool = False  # shares its kernels with the plain cache

    @property
    def is_latent(self):
        return self.features > 256 and self.value_features is not None

    def __str__(self):
        head = f"{self.features}" + (f"x{self.value_features}" if self.value_features else "")
        cache = ("paged" if self.paged else "contiguous") + (f"-int{self.bits}" if self.bits < 16 else "")
        return f"{str(self.dtype).removeprefix('torch.')}-{head}-{self.scores}-{cache}" + "-rotated" * self.rotated


def sweep(kind, variant, device, count, longest):
    """Reports all the failing cases together: what they have in common is the best clue."""
    failures = []
    for seed in range(count):
        case = kind(variant, device, seed, longest)
        try:
            case.check()
        except AssertionError as error:
            failures.append(f"{case}\n    {str(error).splitlines()[0]}")
        except Exception as error:
            raise RuntimeError(
                "\n".join([f"{case} raised {error!r}, after {len(failures)} failures", *failures])
            ) from error
    if failures:
        pytest.fail("\n".join([f"{len(failures)} of {count} {variant} cases failed:", *failures[:8]]), pytrace=False)


class Case:
    """Subclasses draw the lengths and lay out the keys. `told` has every choice, for a failure's message."""

    def __init__(self, variant, device, seed, longest):
        self.variant, self.device, self.longest = variant, device, longest
        self.random = random.Random(f"{type(self).__name__} {variant} {seed}")
        torch.manual_seed(self.random.getrandbits(32))
        self.told = {"seed": seed}
        self.batch = self.choose("batch", 1, 2, 3, 5)
        self.kv_heads = self.choose("kv_heads", *((1, 1, 2) if variant.features > 256 else (1, 2, 3)))
        exact = variant.value_features or variant.bits < 16
        self.features = self.choose("features", *(variant.features - (0 if exact else n) for n in (0, 0, 8, 16, 24)))
        self.value_features = variant.value_features or self.features
        self.layout = self.choose("layout", "contiguous", "padded", "heads first")
        self.options = {}

    def __str__(self):
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in self.told.items())})"

    def tell(self, name, value):
        self.told[name] = value
        return value

    def choose(self, name, *values):
        return self.tell(name, self.random.choice(values))

    def maybe(self, name, chance=0.4):
        return self.tell(name, self.random.random() < chance)

    def length(self):
        """Often empty, tiny, or at the edge of a tile."""
        kind, randint = self.random.random(), self.random.randint
        if kind < 0.12:
            return randint(0, 2)
        if kind < 0.35:
            return 64 * randint(1, 6) + randint(-1, 1)
        return randint(1, 100 if kind < 0.55 else self.longest)

    def lengths(self, name, same=False):
        return self.tell(name, [self.length()] * self.batch if same else [self.length() for _ in range(self.batch)])

    def draw_scores(self, masks=True):
        options, scores, randint = self.options, self.variant.scores, self.random.randint
        options["softmax_scale"] = self.choose("softmax_scale", None, None, round(3 / self.features**0.5, 3))
        if masks:
            options["causal"] = self.maybe("causal", 0.5)
            left, right = (self.random.choice([-1, 0, randint(1, 40), randint(1, self.longest)]) for _ in "lr")
            options["window_size"] = self.choose("window_size", (-1, -1), (left, right))
        extras = {"plain": [""], "general": ["softcap", "alibi", "softcap alibi"]}
        extra = self.random.choice(extras.get(scores, ["", "softcap", "alibi", "softcap alibi"]))
        if "softcap" in extra or (extra and not masks):
            options["softcap"] = self.choose("softcap", 2.0, 30.0)
        if "alibi" in extra and masks:
            shape = self.choose("alibi_slopes", (self.heads,), (self.batch, self.heads))
            options["alibi_slopes"] = torch.rand(shape, device=self.device) * self.choose("steepest", 0.01, 0.3)
        if scores == "dropout":
            options["dropout_p"] = self.choose("dropout_p", 0.17, 0.5)
        if self.maybe("sinks"):
            options["sinks"] = 3 * torch.randn(self.heads, device=self.device)

    def normal(self, *shape):
        return randn(*shape, device=self.device, dtype=self.variant.dtype)

    def input(self, *shape):
        x = poisoned(shape, self.device, self.variant.dtype, layout=self.layout)
        return x.copy_(self.normal(*shape))

    def make_stores(self, shape, places, firsts, ends):
        """`places` has, for each request, the stores' indices of its positions. Only firsts to ends get numbers."""
        self.places, variant = places, self.variant
        self.k, self.v = (
            poisoned(
                (*shape, self.kv_heads, size), self.device, variant.dtype, variant.bits, self.layout, variant.rotated
            )
            for size in (self.features, self.value_features)
        )
        self.shared = variant.features > 256 and self.maybe("values_are_keys", 0.7 if variant.is_latent else 0.2)
        if self.shared:
            self.v = self.k[..., : self.value_features]
        for r, (first, end) in enumerate(zip(firsts, ends, strict=True)):
            for store in (self.v, self.k):
                store[self.at(r, first, end)] = self.normal(end - first, self.kv_heads, store.shape[-1])

    def make_slots(self, slots, capacity, firsts, ends):
        positions = torch.arange(capacity)
        places = [(torch.full_like(positions, slot), positions) for slot in slots[: self.batch]]
        self.make_stores((len(slots), capacity), places, firsts, ends)

    def make_pages(self, firsts, ends, appended=0):
        """Returns the table, which has -1 for each page without keys."""
        size = self.choose("page_size", 1, 3, 16, 48, 64, 256)
        width = self.tell("table_width", (max(ends) + appended) // size + self.random.choice([1, 1, 4]))
        pages = torch.randperm(self.batch * width + 2)[2:].view(self.batch, width)
        starts, positions = torch.arange(width) * size, torch.arange(width * size)
        for row, first, end in zip(pages, firsts, ends, strict=True):
            row[(starts >= end + appended) | (starts + size <= first)] = -1
        places = [(row[positions // size], positions % size) for row in pages]
        self.make_stores((pages.numel() + 2, size), places, firsts, ends)
        table = torch.full((self.batch, width + 3), -1, dtype=torch.int32, device=self.device)
        return table[:, :width].copy_(pages)

    def at(self, r, start, stop):
        return tuple(index[start:stop].to(self.device) for index in self.places[r])

    def call(self, function, q, *arguments, **options):
        # The allocator hands these blocks out again, so a result that is not written shows as NaN.
        stale = [q.new_full((*q.shape[:-1], self.value_features), torch.nan), q[..., 0].float().add(torch.nan)]
        del stale
        if q.is_cuda:
            poison_shared_memory()
        results = function(q, self.k, self.v, *arguments, **options, **self.options)
        if q.is_cuda:
            torch.cuda.synchronize()
        assert results[0].is_contiguous() and results[1].is_contiguous()
        return results

    def judge(self, r, q, first, end, out, lse, signed=None):
        options, probabilities = dict(self.options), None
        if "alibi_slopes" in options:
            options["alibi_slopes"] = options["alibi_slopes"].expand(self.batch, -1)[r]
        if "dropout_p" in options:
            used = signed[r, :, : len(q), : end - first]
            assert signed[r].count_nonzero() == used.count_nonzero(), f"request {r}: probabilities outside its lengths"
            options["keep"], probabilities = ~used.signbit(), used.abs()
        index = self.at(r, first, end)
        try:
            assert out.dtype == q.dtype
            assert_attends(Answer(out, lse, probabilities), q, self.k[index], self.v[index], **options)
        except AssertionError as error:
            raise AssertionError(f"request {r}: {error}") from None


class Prefill(Case):
    def check(self):
        self.heads = self.kv_heads * self.choose("group", 1, 1, 2, 4, 5)
        self.draw_scores()
        if self.variant.paged or self.maybe("varlen", 0.5):
            self.check_varlen()
        else:
            self.check_dense()

    def check_dense(self):
        queries = self.tell("queries", self.length())
        keys = self.choose("keys", queries, self.length())
        firsts, ends, extras = [0] * self.batch, [keys] * self.batch, {}
        if self.maybe("right_padded", 0.3):
            ends = self.tell("seqused_k", [self.random.randint(0, keys) for _ in ends])
            extras["seqused_k"] = int32(ends, self.device)
        if self.maybe("left_padded", 0.3):
            firsts = self.tell("leftpad_k", [self.random.randint(0, end) for end in ends])
            extras["leftpad_k"] = int32(firsts, self.device)
        self.make_slots(range(self.batch), keys, firsts, ends)
        q = self.input(self.batch, queries, self.heads, self.features)
        out, lse, signed = self.call(attention.flash_attn_func, q, return_attn_probs=True, **extras)
        for r in range(self.batch):
            self.judge(r, q[r], firsts[r], ends[r], out[r], lse[r], signed)

    def check_varlen(self):
        queries = self.lengths("queries")
        keys = queries if self.maybe("self_attention") else self.lengths("keys")
        firsts, ends, extras = [0] * self.batch, keys, {}
        if self.maybe("right_padded", 0.25):
            ends = self.tell("seqused_k", [self.random.randint(0, length) for length in keys])
            extras["seqused_k"] = int32(ends, self.device)
        if self.variant.paged:
            extras["block_table"] = self.make_pages(firsts, ends)
        else:
            places = [(positions,) for positions in torch.arange(sum(keys)).split(keys)]
            self.make_stores((sum(keys),), places, firsts, ends)
        q, slack = self.input(sum(queries), self.heads, self.features), self.choose("max_seqlen_slack", 0, 0, 200)
        bounds = offsets(queries, self.device), offsets(keys, self.device), max(queries) + slack, max(keys) + slack
        out, lse, signed = self.call(attention.flash_attn_varlen_func, q, *bounds, return_attn_probs=True, **extras)
        assert lse.shape == (self.heads, len(q))
        for r, stop in enumerate(accumulate(queries)):
            rows = slice(stop - queries[r], stop)
            self.judge(r, q[rows], 0, ends[r], out[rows], lse[:, rows], signed)


class Decode(Case):
    def check(self):
        groups = (1, 16, 20, 128) if self.variant.is_latent else (1, 2, 4, 4, 7, 8, 16, 20)
        self.heads = self.kv_heads * self.choose("group", *groups)
        if self.variant.paged and self.maybe("decode_attention"):
            self.check_tokens()
        else:
            self.check_kvcache()

    def check_tokens(self):
        self.draw_scores(masks=False)
        ends, extras = self.lengths("keys"), {}
        tokens = torch.randperm(sum(ends) + 5)[5:]
        self.make_stores((len(tokens) + 5,), [(own,) for own in tokens.split(ends)], [0] * self.batch, ends)
        skipped = self.choose("unused_indices", 0, 3)
        indices = int32([-1] * skipped + tokens.tolist() + [-1] * skipped, self.device)
        most = extras["max_kv_splits"] = self.choose("max_kv_splits", None, None, 1, 3, 16, 128)
        if counts := self.choose("num_kv_splits", None, [self.random.randint(1, most or 8) for _ in ends]):
            most = extras["max_kv_splits"] = self.tell("max_kv_splits", most or 8)
            extras["num_kv_splits"] = int32(counts, self.device)
        partials = extras["return_partials"] = bool(most) and self.maybe("return_partials")

        q, indptr = self.input(self.batch, self.heads, self.features), offsets(ends, self.device) + skipped
        out, lse = self.call(attention.decode_attention, q, indptr, indices, return_lse=True, **extras)
        if partials:
            assert out.dtype == torch.float32 and len(out) == len(lse) == most
            assert all(lse[count:, r].isneginf().all() for r, count in enumerate(counts or [])), "too many parts"
            out, lse = attention.merge_attention_states(out, lse)
            out = out.to(q.dtype)
        for r in range(self.batch):
            self.judge(r, q[r, None], 0, ends[r], out[r, None], lse[r, :, None])

    def check_kvcache(self):
        self.draw_scores()
        queries = self.choose("queries", 1, 1, 1, 1, 2, 3, 5, 9, 9 if self.variant.is_latent else 150)
        new = self.choose("appended", 0, 0, queries, queries, queries, self.random.randint(1, 70))
        kinds = ("tensor", "tensor", "tensor", "int") + (() if new or self.variant.paged else (None,))
        kind = self.choose("cache_seqlens", *kinds)
        cached = self.lengths("cached", same=kind != "tensor")
        extras = {"cache_seqlens": {"tensor": int32(cached, self.device), "int": cached[0], None: None}[kind]}
        extras["num_splits"] = self.choose("num_splits", 0, 0, 0, 1, 2, 7, 128)
        firsts = [0] * self.batch
        if self.maybe("left_padded", 0.25):
            firsts = self.tell("cache_leftpad", [self.random.randint(0, length) for length in cached])
            extras["cache_leftpad"] = int32(firsts, self.device)
        if self.variant.paged:
            extras["block_table"] = self.make_pages(firsts, cached, new)
        else:
            slots = list(range(self.batch + 2))
            if self.maybe("redirected"):
                slots = self.tell("cache_batch_idx", self.random.sample(slots, len(slots)))
                extras["cache_batch_idx"] = int32(slots[: self.batch], self.device)
            spare = self.random.choice([0, 1, 300]) if kind else 0
            self.make_slots(slots, self.tell("capacity", max(cached) + new + spare), firsts, cached)

        q = rotated = self.input(self.batch, queries, self.heads, self.features)
        expected_k = twin(self.k)
        expected_v = expected_k[..., : self.value_features] if self.shared else twin(self.v)
        if new:
            k = extras["k"] = self.input(self.batch, new, self.kv_heads, self.features)
            v = k[..., : self.value_features] if self.shared else self.input(*k.shape[:-1], self.value_features)
            extras["v"] = v
            if self.features >= 16 and not self.shared and self.maybe("rotary", 0.6):
                rotated, k = self.add_rotary(extras, q, k, cached)
            for r, start in enumerate(cached):
                expected_v[self.at(r, start, start + new)] = v[r]
                expected_k[self.at(r, start, start + new)] = k[r]

        out, lse = self.call(attention.flash_attn_with_kvcache, q, return_softmax_lse=True, **extras)
        assert_same_memory("k_cache", self.k, expected_k)
        assert_same_memory("v_cache", self.v, expected_v)
        for r in range(self.batch):
            self.judge(r, rotated[r], firsts[r], cached[r] + new, out[r], lse[r])

    def add_rotary(self, extras, q, k, cached):
        """Returns q and k, rotated."""
        most = self.features // 16
        rotary_dim = self.choose("rotary_dim", 16 * most, 16 * self.random.randint(1, most))
        tables = rotary_tables(max(cached) + max(q.shape[1], k.shape[1]), rotary_dim, self.device, q.dtype)
        extras["rotary_cos"], extras["rotary_sin"] = tables
        interleaved = extras["rotary_interleaved"] = self.maybe("rotary_interleaved", 0.5)

        def rotated(x, advance):
            steps = torch.arange(x.shape[1], device=self.device) * advance
            return torch.stack([rotate(x[r], cached[r] + steps, *tables, interleaved) for r in range(self.batch)])

        return rotated(q, self.options["causal"] or self.options["window_size"] != (-1, -1)), rotated(k, True)
