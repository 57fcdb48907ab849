import json
import subprocess
import sys

import pytest
import torch

import dqgemm
from bench import cpu, cutlass, decoder, experts, first_use, gemm, overhead, plot, report, serve, timing
from bench.rounding import rounded_inputs
from bench.shapes import Layer


@pytest.fixture
def quick(device, monkeypatch):
    """Few copies; and without a GPU, the host's clock in place of CUDA graphs."""
    for module in (gemm, experts):
        monkeypatch.setattr(module, "cold_copies", lambda nbytes: 2)
        if device == "cpu":
            monkeypatch.setattr(module, "race", lambda entries, between=None: timing.race_on_host(entries))


@pytest.mark.parametrize(
    "flags", ["", "--weight-type nvfp4 --input-bits 8", "--asymmetric --act-order --batch-invariant --spaced"]
)
def test_gemm_rows_become_plots(flags, device, quick, tmp_path):
    args = gemm.parse(f"--only cublas dqgemm --tokens 1 8 {flags}".split())
    rows = [{"model": "tiny", **row} for row in gemm.measure(Layer("o", 128, 256), args, device)]
    assert [(row["tokens"], list(row["us"])) for row in rows] == [(m, ["cublas", "dqgemm"]) for m in (1, 8)]

    report.save(tmp_path / "run.json", device, vars(args), roof={"tb_per_s": 1, "tflop_per_s": 100}, rows=rows)
    plot.main([str(tmp_path / "run.json")])
    for kind in ("speed-up", "roofline"):
        assert (tmp_path / f"run-tiny-{kind}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("input_bits", [8, 16])
def test_a_rounded_result_is_right_only_where_it_was_allowed(input_bits, monkeypatch):
    def rounding(x, packed, **options):
        return torch.nn.functional.linear(rounded_inputs(x, torch.float8_e4m3fn).float(), gemm.dequantize(packed))

    monkeypatch.setattr(gemm.dqgemm, "linear", rounding)
    monkeypatch.setattr(timing, "MAX_ERROR", 0.01)
    monkeypatch.setattr(gemm, "cold_copies", lambda nbytes: 1)
    monkeypatch.setattr(gemm, "race", lambda entries, between: timing.race_on_host(entries))
    args = gemm.parse(f"--only dqgemm --tokens 8 --input-bits {input_bits}".split())
    (row,) = gemm.measure(Layer("o", 128, 256), args, "cpu")
    assert ("dqgemm" in row["us"]) == (input_bits == 8)


@pytest.mark.parametrize("model", experts.BLOCKS)
def test_experts_are_timed_with_or_without_humming(model, device, quick, monkeypatch):
    monkeypatch.setitem(sys.modules, "bench.humming_experts", None)
    block = experts.BLOCKS[model]._replace(experts=8, top_k=2, hidden=256, intermediate=128)
    (row,) = experts.measure(block, experts.parse(["--tokens", "5", "--input-bits", "8"]), device)
    assert list(row["us"]) == ["dqgemm"]
    assert list(timing.left_out) == ["humming"]


@torch.no_grad()
def test_decoder_is_timed_beside_transformers(device):
    sizes = decoder.LLAMA3_8B | {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 128}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1}
    (row,) = decoder.measure(
        sizes, decoder.parse(["--batches=2", "--context=9", "--new-tokens=3", "--input-bits=8"]), device
    )
    assert all(value > 0 for name in ("Decoder", "transformers") for value in row[name].values())
    assert ("step_us" in row) == (device == "cuda")


def test_the_served_model_is_a_gptq_checkpoint(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 4}
    serve.write_model(tmp_path, sizes | {"num_hidden_layers": 1}, "cpu")
    weight = dqgemm.from_pretrained(tmp_path, device="cpu").model.layers[0].mlp.up_proj.dequantize()
    assert weight.shape == (128, 256) and weight.mean().abs() < 0.05 * weight.std()


def test_first_use_has_a_time_for_each_case_and_prompt(monkeypatch, capsys):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    monkeypatch.setattr(first_use, "SIZES", first_use.SIZES | sizes)
    first_use.print_table((1, 9), [first_use.measure(case, (1, 9), "cpu") for case in first_use.CASES])
    header, *lines = capsys.readouterr().out.splitlines()
    assert tuple(header.split()[-3:]) == first_use.CASES
    assert [len([float(word) for word in line[28:].split()]) for line in lines] == [3] * 5


@pytest.mark.parametrize("weight_type", ["int", "nvfp4"])
def test_cpu(weight_type, tmp_path):
    flags = f"--shape 128 256 --tokens 1 20 --cold-mb 0.1 --weight-type {weight_type}".split()
    cpu.main([*flags, "--json", str(tmp_path / "a.json")])
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert [list(row["us"]) for row in rows] == [["nn.Linear", "dqgemm"]] * 2


@pytest.mark.parametrize("command", [gemm, experts, overhead, decoder, first_use, serve])
def test_gpu_benchmarks_say_that_they_need_one(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        command.main([])


def test_plot_names_the_command_that_writes_its_input(tmp_path):
    with pytest.raises(SystemExit, match=r"python -m bench\.gemm"):
        plot.main([str(tmp_path / "missing.json")])


def test_cutlass_needs_nvcc_only_until_it_is_built(tmp_path, monkeypatch):
    monkeypatch.setattr(cutlass, "BUILT", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="nvcc"):
        cutlass.build(90, torch.float16)
    cutlass.library_path(90, torch.float16).touch()
    assert cutlass.build(90, torch.float16).is_file()


def test_cutlass_emits_the_kernel_that_the_wrapper_names(tmp_path):
    pytest.importorskip("pydot", reason="cutlass_cppgen needs it")
    source = subprocess.check_output([sys.executable, cutlass.EMITTER, "90", "bf16"], cwd=tmp_path, text=True)
    assert "using DeviceKernel" in source
    assert "cutlass::bfloat16_t, cutlass::layout::ColumnMajor" in source


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "block"), [(1, 8), (16, 8), (256, 24)])
def test_routes_are_sorted_into_blocks_of_one_expert(tokens, block):
    routing = pytest.importorskip("bench.routing")
    index = torch.rand(tokens, 128, device="cuda").topk(8).indices.int()
    ids, owners, used = (tensor.tolist() for tensor in routing.sort_routes(index, 128, block))
    expected_ids, expected_owners = [], []
    for expert in range(128):
        routes = torch.where(index.flatten() == expert)[0].tolist()
        routes += [index.numel()] * (-len(routes) % block)
        expected_ids += routes
        expected_owners += [expert] * (len(routes) // block)
    assert ids[: used[0]] == expected_ids
    assert owners[: used[0] // block] == expected_owners
