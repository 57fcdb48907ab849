import json

from bench import qlora


def test_every_case_is_checked_and_timed(device, tmp_path):
    qlora.main(f"--small --tokens 32 --device {device} --json {tmp_path / 'run.json'}".split())
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert [row["case"] for row in rows] == list(qlora.CASES)
    assert all(row["ms"]["bfloat16"] > 0 and row["ms"]["dqgemm"] > 0 for row in rows)
