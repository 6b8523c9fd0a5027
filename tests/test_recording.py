"""The shortcuts that keep a step's record cheap lose nothing."""

import random

import numpy as np
import pytest
import torch

from hf_sentinel.recording import formats
from hf_sentinel.recording.codec import Encoder, decode
from hf_sentinel.recording.folder import RunFolder
from hf_sentinel.recording.randomness import RandomState, restore_rng
from hf_sentinel.recording.record import Record
from hf_sentinel.recording.recorder import Recorder
from hf_sentinel.recording.ring import RingWriter, read_ring

MOVES = {
    "nothing": lambda: None,
    "python": random.random,
    "python's stored gaussian": lambda: random.gauss(0, 1),
    "python's seed": lambda: random.seed(random.random()),
    "numpy": np.random.random,
    "numpy's stored gaussian": np.random.standard_normal,
    "numpy's seed": lambda: np.random.seed(np.random.randint(1000)),
    "numpy's generator": lambda: np.random.set_bit_generator(np.random.MT19937(np.random.randint(1000))),
    "torch": lambda: torch.rand(1),
}


def draws():
    return random.gauss(0, 1), random.random(), np.random.standard_normal(), np.random.random(), torch.rand(1).item()


@pytest.mark.parametrize("move", MOVES)
def test_each_way_to_move_a_generator_is_noticed(move):
    state, expected = RandomState(None), []
    for _ in range(4):
        MOVES[move]()
        expected.append((state.take(), RandomState(None).take()))
    assert all(kept == fresh for kept, fresh in expected)
    following = draws()
    restore_rng(expected[-1][0], None)
    assert draws() == following


def rng_of(step):
    return [b"python" * 50, bytes([step // 7]) * 50, step.to_bytes(2) * 20, b""]


def recorded(tmp_path, steps, capacity):
    recorder = Recorder(RunFolder(tmp_path), RunFolder.new_attempt_name(), 0, capacity)
    recorder.open(ranks=1)
    for recorder.step in range(1, steps + 1):
        recorder.window([], rng_of(recorder.step), [], None)
    recorder.end("failed")
    return recorder.path


@pytest.mark.parametrize("steps", [1, 300, 1500])
def test_each_step_in_the_ring_has_its_whole_random_state(tmp_path, steps):
    path = recorded(tmp_path, steps, 1 << 16)
    windows = Record(path).windows
    assert all(window.rng == rng_of(step) for step, window in windows.items())
    assert steps in windows and len(windows) >= 0.95 * len(read_ring(path / formats.RING))


def test_a_step_never_inherits_its_random_state_across_a_lost_frame(tmp_path):
    path = recorded(tmp_path, 100, 1 << 17)
    ring = path / formats.RING
    ring.write_bytes(ring.read_bytes().replace(rng_of(7)[2], bytes(40)))
    windows = Record(path).windows
    assert 6 in windows and 8 not in windows and 100 in windows
    assert all(window.rng == rng_of(step) for step, window in windows.items())


def test_growing_ahead_overwrites_no_frame_and_leaves_no_padding(tmp_path):
    frames = [bytes([number + 1]) * size for number, size in enumerate([10, 1 << 21, 10, 100_000] * 3 + [100_000] * 30)]
    writer = RingWriter(tmp_path / "ring", 1 << 24)
    for frame in frames:
        writer.write(frame)
    assert list(map(bytes, read_ring(tmp_path / "ring"))) == frames
    writer.close()
    assert (tmp_path / "ring").stat().st_size == writer.written


def test_tensors_of_one_type_come_back_whichever_was_seen_first():
    for tensor in (torch.ones(2, dtype=torch.float64, requires_grad=True), torch.ones(2, dtype=torch.float64)):
        assert torch.equal(decode(Encoder().encode(tensor), tensors=True), tensor)
