"""A traceback names the part of the engine that raised, though the parts share line numbers."""

import traceback

import numpy as np
import pytest


async def test_each_frame_is_the_function_that_the_one_before_it_called(pair):
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(1), (4,), (0,))
    with pytest.raises(ValueError, match="share memory") as caught:
        pair.server.recv_into(overlapping)
    frames = traceback.extract_tb(caught.tb)[1:]
    assert [frame.name.rpartition(".")[2] for frame in frames] == [
        "recv_into",
        "start_receive",
        "prepare_receive",
        "check_can_hold",
        "check_runs_apart",
        "check_elements_apart",
    ]
