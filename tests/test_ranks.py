import json
import subprocess
import sys

import pytest
import ranks_script


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """By case, what each of two processes under torchrun found."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *local, ranks_script.__file__, folder], check=True, timeout=600)
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1))
    return {case: (first[case], second[case]) for case in first}


def test_the_gradient_is_that_of_one_process_on_the_joined_batch(found):
    first, second = found["gradients"]
    assert first == second == pytest.approx(ranks_script.gradients(), rel=1e-3, abs=1e-4)


def test_each_row_goes_to_one_process_and_the_noise_differs(found):
    (first, mean), (second, other_mean) = found["batches_and_noise"]
    assert sorted(row for rows, _ in first + second for row in rows) == list(range(12))
    assert len({noise for _, noise in first + second}) == 6
    assert mean == other_mean


def test_all_stop_at_the_same_epoch_with_the_same_weights_and_units(found):
    first, second = found["early_stopping"]
    assert first == second
    assert first[0] == 4


def test_a_short_stream_waits_for_a_long_one(found):
    (short, weights), (long, other_weights) = found["uneven_streams"]
    assert (short, long) == ([0, 1, 5, 6], list(range(10)))
    assert weights == other_weights


def test_an_error_in_one_stops_all_and_they_resume_exactly(found):
    (first, same), (second, also_same) = found["resumed"]
    assert "another failed" in first
    assert "on purpose" in second
    assert same
    assert also_same


def test_different_references_are_refused_unless_a_process_is_alone(found):
    assert all("differ in their data and references" in e for e in found["other_references"])
    assert found["on_its_own"] == (None, 2)


def test_a_shard_is_not_taken_for_all_the_data(found):
    assert all("wrong posterior" in error for error in found["one_sharded_batch"])
