import json

import pytest

from posttrain.cli import main
from posttrain.recipes import merge_demo


def test_a_short_demo_writes_its_results_and_resumes_from_them(tmp_path, monkeypatch):
    steps = {"_BASE_STEPS": 1, "_SPECIALIST_STEPS": 120, "_WARM_UP_STEPS": 4, "_ON_POLICY_STEPS": 4}
    for name, count in steps.items():
        monkeypatch.setattr(merge_demo, name, count)
    main(["demo", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    assert all(set(scores) == set(merge_demo.TASKS) for scores in results.values())
    assert results["specialist"]["shift"] > 0.5 > results["student_before_warm_up"]["shift"]
    assert (tmp_path / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert merge_demo.demo(tmp_path, seed=0) == results
    with pytest.raises(SystemExit, match="holds the demo with seed 0"):
        main(["demo", "--out", str(tmp_path), "--seed", "1"])


def test_prompts_are_tokenized_as_the_specialists_saw_them():
    ids = merge_demo.new_tokenizer().encode(merge_demo.prompt("sort", "310452"))
    assert ids == merge_demo._examples("sort", ["310452"])[0, : len(ids)].tolist()
    training, held_out = merge_demo.split_inputs(0, 8000, 1000)
    assert not set(training) & set(held_out)
