"""Masks that take several segments: of images, packed sequences and chunks, and ready-made ones."""

import pytest
import torch
import transformers
from torch.nn.functional import pad
from transformers import AutoModelForImageTextToText, DynamicCache, StaticCache

from dqgemm.integrations.transformers.attention import attention
from dqgemm.integrations.transformers.attention_mask import make_mask
from dqgemm.integrations.transformers.attention_segments import segment
from tests.integrations.test_attention import GROUPED, SIZES, VOCABULARY, assert_matches, passing, with_attention

IMAGE = VOCABULARY - 1
VISION = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64, "patch_size": 2}
PROMPTS = {  # text, an image's token, or padding
    "plain": ["ttiiiitiiiittt"],
    "left": ["iiiittttiiiitt", "...tiiiitttttt", "......ttttiiii"],
    "right": ["ttttiiiiiiiitt", "tiiiitt.......", "tttttttttttt.."],
    "gaps": ["t..tiiii.ttt.t", ".iiiit.tiiiitt"],
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def multimodal(config, device):
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        if parameter.ndim == 2:  # Gemma's projector starts as zeros, which would make all images alike
            parameter.normal_(0, 0.1)
    return model.to(device, torch.float16 if device == "cuda" else torch.float32)


def gemma3(device, window):
    text = SIZES | GROUPED | {"sliding_window": window, "layer_types": ["sliding_attention", "full_attention"]}
    images = {"vision_config": VISION | {"image_size": 4}, "mm_tokens_per_image": 4, "image_token_index": IMAGE}
    return multimodal(transformers.Gemma3Config(text_config=text, **images), device)


def gemma3_inputs(prompts, device):
    is_image, is_token = (torch.tensor([[c in kinds for c in row] for row in prompts]) for kinds in ("i", "it"))
    inputs = {
        "input_ids": torch.randint(3, IMAGE, is_image.shape).masked_fill(is_image, IMAGE),
        "attention_mask": is_token.long(),
        "token_type_ids": is_image.long(),
        "pixel_values": torch.randn(int(is_image.sum()) // 4, 3, 4, 4),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def eager(q, k, v, visible, softcap=None, sinks=None):
    """In float64. A query that sees nothing gives 0."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT / q.shape[3] ** 0.5
    scores = (scores if softcap is None else (scores / softcap).tanh() * softcap).masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(3, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.double()[:, None, None])
    return ((scores - total).exp().nan_to_num() @ v).transpose(1, 2)


def random_qkv(batch, queries, keys, device):
    dtype = torch.float16 if device == "cuda" else torch.float32
    return torch.randn(batch, 4, queries, 32).to(device, dtype), *torch.randn(2, batch, 2, keys, 32).to(device, dtype)


def assert_close(got, exact):
    """A few roundings of float16, in results of about 1."""
    torch.testing.assert_close(got.double(), exact, rtol=0, atol=4e-3 if got.dtype == torch.float16 else 1e-5)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("prompts", "window"), [("plain", 3), ("left", 6), ("right", 3), ("gaps", 6), ("left", 30)])
def test_gemma3s_images(prompts, window, cache, device):
    """The prompt continues a cache of two tokens, and one step follows it."""
    twin, inputs = gemma3(device, window), gemma3_inputs([f"tt{row}t" for row in PROMPTS[prompts]], device)
    ids, mask, types, pixels = inputs.values()

    def run(model):
        past = DynamicCache(config=model.config) if cache == "dynamic" else StaticCache(model.config, max_cache_len=20)
        parts = []
        for start, stop in ((0, 2), (2, 16), (16, 17)):
            images = {"pixel_values": pixels.to(model.dtype), "token_type_ids": types[:, :stop]} if start == 2 else {}
            parts.append(model(ids[:, start:stop], attention_mask=mask[:, :stop], **images, **passing(model, past)))
        return torch.cat([part.logits for part in parts], 1)[mask.bool()]

    assert_matches(run(with_attention(twin)), twin, run)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=str)
def test_gemma3_generates(options):
    twin, inputs = gemma3("cpu", window=6), gemma3_inputs(PROMPTS["left"], "cpu")
    options = options | {"max_new_tokens": 3, "do_sample": False, "output_logits": True}
    ours, theirs = (m.generate(**inputs, **options, return_dict_in_generate=True) for m in (with_attention(twin), twin))
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sizes", [[(8, 8)], [(8, 4), (4, 4), (8, 12)]], ids=str)
def test_mistral3s_images(sizes, device):
    vision = VISION | {"model_type": "pixtral", "image_size": 12, "head_dim": 32}
    config = transformers.Mistral3Config(vision_config=vision, text_config=SIZES | GROUPED, image_token_index=IMAGE)
    twin, pixels = multimodal(config, device), torch.randn(len(sizes), 3, 8, 12, device=device)
    ids = torch.tensor([[token for h, w in sizes for token in (5, *[IMAGE] * (h * w // 16), 7)]], device=device)

    def run(model):
        return model(ids, pixel_values=pixels.to(model.dtype), image_sizes=torch.tensor(sizes)).logits

    assert_matches(run(with_attention(twin)), twin, run)


@pytest.mark.parametrize("scores", [{}, {"softcap": 2.0, "sinks": torch.arange(4.0)}], ids=["plain", "general"])
def test_any_runs_of_keys(scores, device):
    """Both ends of the run wander, so that segments begin for every reason, and some queries see nothing."""
    scores = {name: x.to(device) if name == "sinks" else x for name, x in scores.items()}
    steps = torch.tensor([0, 0, 0, 1, 1, 1, 1, 1, -2, 3])
    for queries, keys in [(1, 9), (2, 1), *[(30, 26)] * 15, (40, 70)]:
        firsts, ends = steps[torch.randint(len(steps), (2, 3, 1, queries, 1))].cumsum(3)
        positions, is_token = torch.arange(keys), torch.rand(3, 1, 1, keys) < 0.85
        visible = ((positions >= firsts - 2) & (positions < ends + 3) & is_token).to(device)
        q, k, v = random_qkv(3, queries, keys, device)
        unused = ~visible.any(2)[..., None]
        out, _ = attention(None, q, *(x.masked_fill(unused, torch.nan) for x in (k, v)), visible, **scores)
        assert_close(out, eager(q, k, v, visible, **scores))


def test_uneven_heads_are_padded_before_they_become_pages():
    q, k, v = torch.randn(3, 4, 16, 8, 20)
    visible = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    with torch.profiler.profile(profile_memory=True) as profile:
        out, _ = attention(None, q, k, v, visible)
    assert_close(out, eager(q, k, v, visible))
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 2 * k.nbytes


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float16).min, -1e4])
@pytest.mark.parametrize("shape", [(2, 1, 1, 7), (1, 1, 5, 7)])
def test_a_ready_made_mask_may_be_numbers_and_broadcast(hidden, shape, device):
    q, k, v = random_qkv(2, 5, 7, device)
    visible = (torch.arange(7) < torch.randint(1, 7, (*shape[:3], 1))).to(device)
    bias = q.new_zeros(shape).masked_fill(~visible, hidden)
    assert_close(attention(None, q, k, v, bias)[0], eager(q, k, v, visible))


def test_a_mask_that_hides_everything_gives_zeros(device):
    out, _ = attention(None, *random_qkv(2, 5, 7, device), torch.zeros(2, 1, 5, 7, dtype=torch.bool, device=device))
    assert out.shape == (2, 5, 4, 32) and not out.any()


def test_a_compiled_graph_reads_a_ready_made_mask(device):
    torch.compiler.reset()
    (q, k, v), visible = random_qkv(2, 5, 7, device), torch.ones(1, 1, 5, 7, dtype=torch.bool, device=device).triu()
    out, _ = torch.compile(attention, backend="aot_eager", fullgraph=True)(None, q, k, v, visible)
    assert_close(out, eager(q, k, v, visible))


def test_gemma3s_images_in_a_compiled_graph(device):
    torch.compiler.reset()
    twin, inputs = gemma3(device, window=6), gemma3_inputs(PROMPTS["left"], device)
    ids, mask, types, _ = inputs.values()

    def run(model):
        return model(ids.clamp(max=IMAGE - 1), attention_mask=mask, token_type_ids=types).logits[mask.bool()]

    assert_matches(run(torch.compile(with_attention(twin), backend="eager", fullgraph=True)), twin, run)


def test_compiled_images_with_positions_ask_for_an_attention_mask():
    torch.compiler.reset()
    twin, inputs = gemma3("cpu", window=6), gemma3_inputs(PROMPTS["plain"], "cpu")
    ids, mask, types, _ = inputs.values()
    compiled = torch.compile(with_attention(twin), backend="eager", fullgraph=True)

    def run(model, mask=mask):
        positions = torch.arange(ids.shape[1])[None]
        return model(ids.clamp(max=IMAGE - 1), attention_mask=mask, token_type_ids=types, position_ids=positions).logits

    with pytest.raises(RuntimeError, match="With images, pass an attention_mask"):
        run(compiled, mask=None)
    assert_matches(run(compiled), twin, run)


@pytest.mark.parametrize(("queries", "keys"), [(4, 9), (9, 4)])
def test_a_window_between_sequences_of_different_lengths(queries, keys, device):
    band = transformers.masking_utils.sliding_window_bidirectional_mask_function(2)
    mask = make_mask(1, queries, keys, mask_function=band, local_size=2, allow_is_bidirectional_skip=False)
    q, k, v = random_qkv(1, queries, keys, device)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(2).triu(-2)
    assert_close(attention(None, q, k, v, mask)[0], eager(q, k, v, visible))


@pytest.mark.parametrize(("window", "calls"), [(1000, 2), (150, 4)])
def test_more_images_need_no_more_calls(window, calls):
    is_image = torch.arange(1000) % 100 >= 60
    blocks = torch.where(is_image, torch.arange(1000) // 100, -1)
    visible = (((blocks[:, None] == blocks) & is_image) | torch.ones(1000, 1000).tril().bool()).triu(1 - window)
    mask = segment(visible[None])
    assert len(mask.calls) == calls and sum(len(call.lengths) for call in mask.calls) == 20


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(1, 4, 5, 5, dtype=torch.bool), r"mask of shape \[1, 4, 5, 5\]"),
        (torch.ones(1, 1, 5, 6, dtype=torch.bool), r"mask of shape \[1, 1, 5, 6\]"),
        (torch.ones(2, 5, dtype=torch.bool), r"mask of shape \[2, 5\]"),
        (torch.full((1, 1, 5, 5), -100.0).triu(1), "a bias on the scores"),
        (torch.ones(1, 1, 5, 5, dtype=torch.long).tril(), "a bias on the scores"),
        (pad(torch.eye(5)[:, 1:], (1, 0), value=1).bool()[None, None], "skips keys"),
    ],
)
def test_other_ready_made_masks_raise(mask, message):
    with pytest.raises(ValueError, match=f"{message}.*sdpa"):
        attention(None, *random_qkv(2, 5, 5, "cpu"), mask)
