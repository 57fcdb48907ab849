"""Attention in plain PyTorch and float32. Queries go in blocks, so that memory grows only linearly with the length."""

import torch
from torch import Tensor

from dqgemm.attention.call import Append, Keys, Queries, Result, Rotary, Scores, Splits
from dqgemm.attention.cpu_cache import Request
from dqgemm.attention.hadamard import hadamard
from dqgemm.attention.results import batch_size, blank_result

BLOCK_SCORES = 2**21  # scores held at a time, unless a single query has more
BLOCK_QUERIES = 128  # at most; small blocks skip most of the keys that a mask hides


@torch.autocast("cpu", enabled=False)
def attend(
    queries: Queries, keys: Keys, scores: Scores, append: Append | None, splits: Splits, probabilities: bool
) -> Result:
    requests = [Request(keys, index) for index in range(batch_size(queries))]
    q = queries.q if append is None else _append(requests, queries.q, keys, append)
    result = blank_result(queries, keys, splits, probabilities)
    outs, lses = (result.out, result.lse) if splits.keep else (result.out[None], result.lse[None])

    for index, request in enumerate(requests):
        outer, rows = _query_rows(queries, index)
        slopes = None if scores.alibi_slopes is None else scores.alibi_slopes[index]
        dropped = None if result.probabilities is None else result.probabilities[index]
        for part, span in enumerate(_parts(request, splits)):
            own = scores._replace(alibi_slopes=slopes, sinks=scores.sinks if part == 0 else None)
            into = Result(outs[part, outer, rows], lses[part, outer, :, rows], dropped)
            _attend_to_span(q[outer, rows], request, span, own, into)
    return result


def merge(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    weighted = lses.softmax(0)[..., None] * outputs
    return weighted.masked_fill_(lses.isneginf()[..., None], 0).sum(0).to(outputs.dtype), lses.logsumexp(0)


def _append(requests: list[Request], q: Tensor, keys: Keys, append: Append) -> Tensor:
    """Returns the queries, rotated like the new keys."""
    k, v, rotary = append
    assert keys.lengths is not None
    if rotary is not None:
        starts = keys.lengths.long()[:, None]
        k = _rotate(k, starts + torch.arange(k.shape[1], device="cpu"), rotary)
        q = _rotate(q, starts + torch.arange(q.shape[1], device="cpu") if rotary.queries_advance else starts, rotary)
    for request, start, new_k, new_v in zip(requests, keys.lengths.tolist(), k, v, strict=True):
        request.write(start, new_k, new_v)
    return q


def _rotate(x: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    rows, pairs = rotary.cos.shape
    cos, sin = (table[positions.clamp(0, rows - 1), None].float() for table in (rotary.cos, rotary.sin))
    x = x.clone()
    rotated = x[..., : 2 * pairs]
    a, b = (rotated[..., ::2], rotated[..., 1::2]) if rotary.interleaved else rotated.chunk(2, -1)
    a[:], b[:] = a * cos - b * sin, a * sin + b * cos
    return x


def _query_rows(queries: Queries, index: int) -> tuple[int, slice]:
    if queries.offsets is None:
        return index, slice(None)
    start, stop = queries.offsets[index : index + 2].clamp(min=0).tolist()
    return 0, slice(start, stop)


def _parts(request: Request, splits: Splits) -> list[range]:
    """Splitting gains nothing here, so it is done only when the parts are to be returned."""
    count = splits.most if splits.keep else 1
    if splits.each is not None:
        count = max(1, min(int(splits.each[request.index]), count))
    first, length = request.first, request.end - request.first
    return [range(first + length * part // count, first + length * (part + 1) // count) for part in range(count)]


def _visible(span: range, positions: range, scores: Scores) -> range:
    """The keys of `span` that any query at these positions sees."""
    start = span.start if scores.left < 0 else max(span.start, positions.start - scores.left)
    stop = span.stop if scores.right < 0 else min(span.stop, positions.stop + scores.right)
    return range(start, max(start, stop))


def _attend_to_span(q: Tensor, request: Request, span: range, scores: Scores, into: Result) -> None:
    length, heads, _ = q.shape
    positions = range(request.end - length, request.end)
    span = _visible(span, positions, scores)
    k, v = request.read(span.start, span.stop)
    rotated = request.keys.k.rotated  # the queries and results are turned, since they are fewer than the keys
    q = hadamard(q) if rotated else q
    step = max(1, min(BLOCK_QUERIES, BLOCK_SCORES // (heads * len(span) + 1)))
    for start in range(0, length, step):
        rows = slice(start, min(start + step, length))
        seen = _visible(span, positions[rows], scores)
        columns = slice(seen.start - span.start, seen.stop - span.start)
        weights, into.lse[:, rows] = _softmax(_scores(q[rows], k[:, columns], positions[rows], seen, scores), scores)
        if scores.dropout > 0:
            dropped = torch.rand_like(weights) < scores.dropout
            if into.probabilities is not None:
                # A request that is longer than promised has more probabilities than there is room for.
                target = into.probabilities[:, rows, seen.start - request.first : seen.stop - request.first]
                target[:] = torch.where(dropped, -weights, weights)[:, : target.shape[1], : target.shape[2]]
            weights.masked_fill_(dropped, 0).div_(1 - scores.dropout)
        out = _grouped_matmul(weights, v[:, columns]).transpose(0, 1)
        into.out[rows] = hadamard(out) if rotated else out


def _scores(q: Tensor, k: Tensor, positions: range, seen: range, scores: Scores) -> Tensor:
    """[heads, queries, keys], and -inf where masked."""
    x = _grouped_matmul(q.transpose(0, 1).float() * scores.scale, k.mT)
    if scores.softcap > 0:
        x.div_(scores.softcap).tanh_().mul_(scores.softcap)
    keys, queries = (torch.arange(span.start, span.stop, device="cpu") for span in (seen, positions))
    ahead = keys - queries[:, None]
    if scores.alibi_slopes is not None:
        x -= scores.alibi_slopes[:, None, None] * ahead.abs()
    if scores.left >= 0:
        x.masked_fill_(ahead < -scores.left, -torch.inf)
    if scores.right >= 0:
        x.masked_fill_(ahead > scores.right, -torch.inf)
    return x


def _softmax(x: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
    """Overwrites x. A row that sees nothing gets zeros, and a log-sum-exp of its sink or -inf."""
    sinks = x.new_full((), -torch.inf) if scores.sinks is None else scores.sinks[:, None, None]
    top = torch.maximum(x.amax(-1, keepdim=True), sinks) if x.shape[-1] else sinks.expand(*x.shape[:-1], 1)
    top = top.masked_fill(top.isneginf(), 0)
    total = x.sub_(top).exp_().sum(-1, keepdim=True) + (sinks - top).exp()
    return x.div_(total.clamp(min=1)), (top + total.log()).squeeze(-1)  # only an empty row's total is under 1


def _grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    """[heads, m, k] by [kv_heads, k, n], without repeating b for each head of a group."""
    heads, m, k = a.shape
    return (a.reshape(len(b), heads // len(b) * m, k) @ b).view(heads, m, b.shape[-1])
