import re

from bench import generate
from tests.decoder.models import float_model


def test_decoder_is_timed_beside_the_models_own_generate(device, tmp_path, capsys):
    float_model().save_pretrained(tmp_path)
    generate.main([str(tmp_path), f"--device={device}", "--batch=2", "--context=5", "--new-tokens=3"])
    assert re.search(r"the fused step.*transformers [1-9].*Decoder [1-9].*speed-up", capsys.readouterr().out, re.DOTALL)
