import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import dqgemm
from bench import generate, models
from tests.decoder.models import float_model


def test_decoder_is_timed_beside_the_models_own_generate(device, tmp_path, capsys):
    float_model().save_pretrained(tmp_path)
    generate.main([str(tmp_path), f"--device={device}", "--batch=2", "--context=5", "--new-tokens=3"])
    assert re.search(r"the fused step.*transformers [1-9].*Decoder [1-9].*speed-up", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("name", models.SHAPES)
def test_a_random_model_has_the_blocks_of_a_whole_one(name):
    shape = models.SHAPES[name]
    small = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 2 * shape.period + 1}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    small |= {size: 8 for size in ("moe_intermediate_size", "num_experts", "n_routed_experts") if size in shape.sizes}
    model = models.random_model(shape._replace(sizes=shape.sizes | small), "cpu")
    config = AutoConfig.for_model(shape.kind, **shape.sizes | small)
    whole = dqgemm.quantize_model(AutoModelForCausalLM.from_config(config, dtype=model.dtype).eval())
    whole.load_state_dict(model.state_dict())
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    torch.testing.assert_close(*(each.generate(torch.tensor([[5, 6]]), **options).logits for each in (model, whole)))
