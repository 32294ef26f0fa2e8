import shutil
from pathlib import Path

import numpy as np
import pytest

from posttrain.rollout import Request, Tokens, WriteAheadLog, read_wal
from posttrain.rollout.wal.file import LOG_NAME


def rows(*values):
    return {"routing": np.array(values, np.int16).reshape(-1, 1)}


def write(folder):
    with WriteAheadLog(folder) as log:
        log.begin([Request("first", [1, 2, 3], 4), Request("last", [4, 5], 2), Request("lone", [6], 1)])
        log.append(
            Tokens(["first", "lone"], [7, 8], [-0.5, -1], 3, rows(12, 30), {"first": rows(10, 11), "lone": rows()})
        )
        log.append(Tokens(["last"], [9], [-2], 3))
        log.append(Tokens(["last"], [10], [-3], 4, {}, {"last": rows(20, 21, 22)}))


def routings(folder):
    return {
        id: [each["routing"].ravel().tolist() for each in (rollout.prompt_fields, rollout.fields) if each]
        for id, rollout in read_wal(folder).items()
    }


WRITTEN = {"first": [[10, 11], [12]], "last": [[20], [21, 22]], "lone": [[], [30]]}


def test_the_stored_log_of_format_2_still_opens(tmp_path):
    """The file stands for logs that users have. Never write it again."""
    shutil.copy(Path(__file__).with_name("format_2.wal"), tmp_path / LOG_NAME)
    assert routings(tmp_path) == WRITTEN
    with WriteAheadLog(tmp_path) as log:
        last = log.rollout("last")
        log.append(Tokens(["first"], [8], [-1.0], 5, rows(13)))
    assert (last.request, last.token_ids, last.logprobs) == (Request("last", [4, 5], 2), [9, 10], [-2, -3])
    assert (last.policy_versions, last.finish_reason) == ([3, 4], "length")
    assert read_wal(tmp_path)["first"].token_ids == [7, 8]


def test_a_cut_at_any_byte_leaves_tokens_with_their_fields_and_no_others(tmp_path):
    write(tmp_path)
    data = (tmp_path / LOG_NAME).read_bytes()
    for size in range(len(data) + 1):
        (tmp_path / LOG_NAME).write_bytes(data[:size])
        counts = {id: len(rollout.token_ids) for id, rollout in read_wal(tmp_path).items()}
        assert routings(tmp_path) == {id: WRITTEN[id] * (count == len(WRITTEN[id][1])) for id, count in counts.items()}
    assert routings(tmp_path) == WRITTEN


def test_compaction_keeps_live_prompt_fields_and_reclaims_the_rest(tmp_path):
    write(tmp_path)
    with WriteAheadLog(tmp_path) as log:
        log.begin([Request("large", [1, 2], 1)])
        log.append(Tokens(["large"], [1], [0], 0, {}, {"large": {"wide": np.zeros((1, 50_000))}}))
        log.release(["large"])
    assert (tmp_path / LOG_NAME).stat().st_size < 2000
    assert routings(tmp_path) == WRITTEN


def test_too_few_rows_are_refused_and_nothing_is_logged(tmp_path):
    with WriteAheadLog(tmp_path) as log:
        log.begin([Request("a", [1, 2, 3])])
        with pytest.raises(ValueError, match="needs 2 rows"):
            log.append(Tokens(["a"], [1], [0], 0, {}, {"a": rows(1)}))
        assert not log.rollout("a").token_ids
