import pytest

from posttrain.recipes import distill
from tests.recipes.support import column


@pytest.mark.parametrize("flag", ["fp8_kv_cache", "fp8_sampler"])
def test_a_run_samples_in_fp8_and_reports_the_gap(config, flag):
    distill(run := config(steps=2, **{flag: True}))
    assert all(1e-3 < gap < 1 for gap in column(run, "logprob_gap"))
