"""Times dqgemm's attention beside whichever peers are installed, in microseconds."""

import argparse
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from bench import report
from bench.attention_peers import fa3_decode, fa3_prefill, flashmla, sdpa
from bench.report import OURS, Row
from bench.timing import COLD_BYTES, Entry, attempt, race
from dqgemm.attention import QuantizedKV, decode_attention, flash_attn_func, flash_attn_with_kvcache

HEADS, KV_HEADS, FEATURES = 32, 8, 128  # Llama-3-8B's
PREFILL_WIDTH, PREFILL_TOKENS = 2048, 16384  # heads x features and batch x length, as in FlashAttention's papers
LATENT_KEYS, LATENT_VALUES, LATENT_PAGE = 576, 512, 64  # DeepSeek-V3's
SDPA_PEERS = {"fa2": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}

Random = Callable[..., Tensor]  # torch.randn, with the dtype and the device filled in


def cold(randn: Random, *shape: int) -> Tensor:
    """Enough 16-bit caches of this shape that none is still in L2 when its turn comes again."""
    return randn(max(2, math.ceil(COLD_BYTES / (2 * math.prod(shape)))), *shape)


def shuffled_pages(batch: int, length: int, page: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The lengths, the page table, and each request's tokens."""
    table = torch.randperm(batch * length // page, device=device, dtype=torch.int32).view(batch, -1)
    tokens = table[..., None] * page + torch.arange(page, device=device, dtype=torch.int32)
    return table.new_full((batch,), length), table, tokens.flatten(1)


def offsets(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def plain_decode(q: Tensor, k: Tensor, v: Tensor, tokens: Tensor | Sequence[Tensor]) -> Tensor:
    """In float32, over a pool of [..., kv_heads, features]; one row for each request."""
    k, v, rows = k.flatten(0, -3), v.flatten(0, -3), []
    for query, own in zip(q, tokens, strict=True):
        keys, values = (x[own].transpose(0, 1).float() for x in (k, v))
        scores = query.float().view(len(keys), -1, q.shape[-1]) @ keys.mT * q.shape[-1] ** -0.5
        rows.append((scores.softmax(-1) @ values).flatten())
    return torch.stack(rows)


def plain_prefill(q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None = None) -> Tensor:
    """By PyTorch, with one row for each request: a causal head's rows differ too much in size to be judged alone."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if window is None:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(1).float()
    blocks, positions = [], torch.arange(q.shape[2], device=q.device)
    for start in range(0, len(positions), window):
        rows, seen = slice(start, start + window), slice(max(0, start - window), start + window)
        behind = positions[rows, None] - positions[seen]
        mask = (behind >= 0) & (behind < window)
        blocks.append(F.scaled_dot_product_attention(q[:, :, rows], k[:, :, seen], v[:, :, seen], mask))
    return torch.cat(blocks, 2).transpose(1, 2).flatten(1).float()


def prefill(
    randn: Random, sizes: Sequence[int] = (64, 128, 256), lengths: Sequence[int] = (1024, 4096, 16384)
) -> Iterator[Row]:
    for features, causal, length in product(sizes, (False, True), lengths):
        q, k, v = randn(3, PREFILL_TOKENS // length, length, PREFILL_WIDTH // features, features)
        calls = {name: partial(sdpa, backend, q, k, v, causal) for name, backend in SDPA_PEERS.items()}
        calls |= {"fa3": fa3_prefill(q, k, v, causal), OURS: partial(flash_attn_func, q, k, v, causal=causal)}
        expected = plain_prefill(q, k, v, causal)
        times = race({name: Entry([call] * 2, expected) for name, call in calls.items()})
        case = {"head size": features, "mask": "causal" if causal else "none", "length": length}
        yield {"case": case, "us": times, "work": (2 if causal else 4) * q.numel() * length, "unit": "TFLOP/s"}


def decode(
    randn: Random,
    shapes: Sequence[tuple[int, int]] = ((1, 1024), (1, 8192), (1, 131072), (16, 4096), (128, 1024), (64, 8192)),
) -> Iterator[Row]:
    for page, (batch, length) in product((1, 16), shapes):
        q, caches = randn(batch, 1, HEADS, FEATURES), cold(randn, 2, batch * length // page, page, KV_HEADS, FEATURES)
        lengths, table, tokens = shuffled_pages(batch, length, page, q.device)
        runs = {
            "fa3": attempt("fa3", partial(fa3_decode, q, caches[0, 0], lengths, table)),
            OURS: partial(flash_attn_with_kvcache, q, cache_seqlens=lengths, block_table=table),
        }
        expected = plain_decode(q, *caches[0], tokens)
        entries = {name: Entry([partial(run, *kv) for kv in caches], expected) for name, run in runs.items() if run}
        # PyTorch's kernels take no page table, so they read the same memory in order.
        in_order = caches.view(-1, 2, batch, length, KV_HEADS, FEATURES)
        expected = plain_decode(q, *caches[0], torch.arange(batch * length, device=q.device).view(batch, -1))
        for name, backend in SDPA_PEERS.items():
            entries[name] = Entry([partial(sdpa, backend, q, *kv) for kv in in_order], expected)
        case = {"page size": page, "batch": batch, "length": length}
        yield {"case": case, "us": race(entries), "work": caches[0].nbytes, "unit": "TB/s"}


def mla(randn: Random, shapes: Sequence[tuple[int, int]] = ((1, 8192), (16, 4096), (128, 4096))) -> Iterator[Row]:
    for heads, (batch, length) in product((16, 128), shapes):
        q = randn(batch, 1, heads, LATENT_KEYS)
        caches = cold(randn, batch * length // LATENT_PAGE, LATENT_PAGE, 1, LATENT_KEYS)
        lengths, table, tokens = shuffled_pages(batch, length, LATENT_PAGE, q.device)
        ours = partial(decode_attention, q[:, 0], kv_indptr=offsets(lengths), kv_indices=tokens.flatten())
        expected = plain_decode(q, caches[0], caches[0, ..., :LATENT_VALUES], tokens)
        entries = {OURS: Entry([partial(ours, k, k[..., :LATENT_VALUES]) for k in caches.flatten(1, 2)], expected)}
        if theirs := attempt("flashmla", partial(flashmla, q, lengths, table, LATENT_VALUES)):
            entries["flashmla"] = Entry([partial(theirs, cache) for cache in caches], expected)
        case = {"heads": heads, "batch": batch, "length": length}
        yield {"case": case, "us": race(entries), "work": caches[0].nbytes, "unit": "TB/s"}


def window(randn: Random, length: int = 32768, size: int = 4096) -> Iterator[Row]:
    q, k, v = randn(3, 1, length, PREFILL_WIDTH // FEATURES, FEATURES)
    full, windowed = (partial(flash_attn_func, q, k, v, causal=True, window_size=(n, 0)) for n in (-1, size - 1))
    times = race(
        {
            OURS: Entry([full] * 2, plain_prefill(q, k, v, True)),
            f"{OURS}-window": Entry([windowed] * 2, plain_prefill(q, k, v, True, size)),
        }
    )
    share = sum(min(keys, size) for keys in range(1, length + 1)) / (length * (length + 1) / 2)
    ratios = {"cost over its share of full causal": ratio(times, f"{OURS}-window", OURS) / share}
    yield {"case": {"length": length, "window": size}, "us": times, "ratios": ratios}


def quantized(randn: Random, batch: int = 64, length: int = 8192, page: int = 16) -> Iterator[Row]:
    q, caches = randn(batch, 1, HEADS, FEATURES), cold(randn, 2, batch * length // page, page, KV_HEADS, FEATURES)
    lengths, table, tokens = shuffled_pages(batch, length, page, q.device)
    run = partial(flash_attn_with_kvcache, q, cache_seqlens=lengths, block_table=table)
    entries = {OURS: Entry([partial(run, *kv) for kv in caches], plain_decode(q, *caches[0], tokens))}
    for bits in (8, 4):
        codes = [[QuantizedKV.from_float(cache, bits) for cache in kv] for kv in caches]
        expected = plain_decode(q, codes[0][0].dequantize(), codes[0][1].dequantize(), tokens)
        entries[f"{OURS}-int{bits}"] = Entry([partial(run, *kv) for kv in codes], expected)
    times = race(entries)
    ratios = {f"int{bits} speed-up": ratio(times, OURS, f"{OURS}-int{bits}") for bits in (8, 4)}
    yield {"case": {"batch": batch, "length": length}, "us": times, "ratios": ratios}


def ragged(randn: Random, batch: int = 64, long: int = 100_000, short: int = 500) -> Iterator[Row]:
    total = long + (batch - 1) * short
    q, caches = randn(batch, HEADS, FEATURES), cold(randn, 2, total, KV_HEADS, FEATURES)
    tokens, entries = torch.randperm(total, device=q.device, dtype=torch.int32), {}
    even = [(total + request) // batch for request in range(batch)]
    uneven = [long if request == batch // 2 else short for request in range(batch)]
    for name, lengths in ((OURS, even), (f"{OURS}-uneven", uneven)):
        run = partial(decode_attention, q, kv_indptr=offsets(tokens.new_tensor(lengths)), kv_indices=tokens)
        entries[name] = Entry([partial(run, *kv) for kv in caches], plain_decode(q, *caches[0], tokens.split(lengths)))
    times = race(entries)
    ratios = {"cost over even lengths": ratio(times, f"{OURS}-uneven", OURS)}
    yield {"case": {"batch": batch, "long": long, "short": short}, "us": times, "ratios": ratios}


SUITES: dict[str, Callable[[Random], Iterator[Row]]] = {
    suite.__name__: suite for suite in (prefill, decode, mla, window, quantized, ragged)
}


def ratio(times: dict[str, float], above: str, below: str) -> float:
    return times.get(above, math.nan) / times.get(below, math.nan)


def summarize(suite: str, rows: list[Row]) -> None:
    for label, value in rows[0].get("ratios", {}).items():
        print(f"{suite} {label}: {value:.2f}")
    peers = dict.fromkeys(name for row in rows for name in row["us"] if not name.startswith(OURS))
    for names in [[name] for name in peers] + [list(peers)] * (len(peers) > 1):
        ratios = [
            min(theirs) / row["us"][OURS]
            for row in rows
            if OURS in row["us"] and (theirs := [row["us"][name] for name in names if name in row["us"]])
        ]
        if ratios:
            baseline = names[0] if len(names) == 1 else "the fastest peer"
            mean = statistics.geometric_mean(ratios)
            print(
                f"{suite} speed-up over {baseline}: geometric mean {mean:.2f}, {min(ratios):.2f} to {max(ratios):.2f}"
            )


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.attention", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--json", type=Path, default=Path("build/bench/attention.json"), help="default: %(default)s")
    return parser.parse_args(argv)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    report.require_gpu()
    torch.manual_seed(0)
    device, randn = torch.cuda.get_device_name(), partial(torch.randn, dtype=getattr(torch, args.dtype), device="cuda")
    print(f"# {device}")
    rows: list[Row] = []
    for suite in args.suites:
        for row in SUITES[suite](randn):
            report.print_times(
                f"{suite} {', '.join(f'{key} {value}' for key, value in row['case'].items())}:", row["us"]
            )
            rows.append({"suite": suite, **row})
            report.save(args.json, device, vars(args), rows=rows)  # an interrupted run keeps its rows
        summarize(suite, [row for row in rows if row["suite"] == suite])
    print(f"wrote {args.json}")
    report.exit_unless_ours_ran()


if __name__ == "__main__":
    main()
