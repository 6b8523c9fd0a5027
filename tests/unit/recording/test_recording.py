"""The shortcuts that keep a step's record cheap lose nothing."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from hf_sentinel.recording import codec, formats
from hf_sentinel.recording.anchors import save_initial
from hf_sentinel.recording.codec import BatchEncoder, decode
from hf_sentinel.recording.folder import RunFolder
from hf_sentinel.recording.formats import RecordedBatch, Status
from hf_sentinel.recording.randomness import random_state, restore_rng
from hf_sentinel.recording.record import Record
from hf_sentinel.recording.recorder import Recorder
from hf_sentinel.recording.ring import RingWriter, read_ring
from hf_sentinel.recording.room import Room
from hf_sentinel.recording.rows import RowEncoder
from hf_sentinel.recording.site import Site


def draws():
    return random.gauss(0, 1), random.random(), np.random.standard_normal(), np.random.random(), torch.randn(1).item()


def test_a_random_state_is_restored_with_its_spare_gaussians():
    draws()
    state, following = random_state(torch.device("cpu")), draws()
    restore_rng(state, torch.device("cpu"))
    assert draws() == following


def test_arrays_and_images_that_cannot_fit_are_not_copied(monkeypatch):
    rows = [{"image": Image.new("RGB", (40, 40)), "masks": [torch.zeros(4800, dtype=torch.uint8)]}]
    roomy, tight = RowEncoder(10_000), RowEncoder(9_000)
    assert roomy.encode(rows) and tight.encode(rows) is None
    copied = []
    monkeypatch.setattr(codec, "Ext", lambda *given: copied.append(given))
    assert tight.encode(rows) is None
    assert BatchEncoder().batch({"masks": rows[0]["masks"][0]}, 4000) == (None, False)
    assert not copied


def test_large_frames_are_read_back_between_small_ones(tmp_path):
    writer, frames = RingWriter(tmp_path / "ring", 1 << 19), [b"a", b"b" * 200_000, b"c", b"d" * 200_000]
    for frame in frames:
        writer.write(frame)
    assert list(map(bytes, read_ring(tmp_path / "ring"))) == frames
    writer.write(last := b"e" * 150_000)
    assert list(map(bytes, read_ring(tmp_path / "ring"))) == [*frames[2:], last]
    writer.close()


def rng_of(step):
    return [b"python" * 50, bytes([step // 7]) * 50, step.to_bytes(2) * 20, b""]


def recorded(tmp_path, steps, capacity):
    recorder = opened(tmp_path, capacity)
    for recorder.step in range(1, steps + 1):
        recorder.window([], rng_of(recorder.step), [], None, None)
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


def opened(tmp_path, capacity=1 << 16):
    recorder = Recorder(Site(RunFolder(tmp_path)), RunFolder.new_attempt_name(), 0, capacity)
    recorder.open(ranks=1)
    return recorder


@pytest.mark.parametrize("capacity", [1 << 14, 1 << 24])
def test_the_rows_of_every_step_are_known_whether_or_not_the_run_lived_to_end(tmp_path, capacity):
    recorder = opened(tmp_path, capacity)
    for recorder.step in range(1, 601):
        numbers = 2 * recorder.step - 1, 2 * recorder.step
        batches = [
            RecordedBatch(number, recorder.step, "train", 0, [number], b"%d" % number, None) for number in numbers
        ]
        recorder.window(batches, rng_of(1), [], None, None)
    killed = Record(recorder.path).steps
    recorder.end("finished")
    assert killed == Record(recorder.path).steps
    assert [killed[step][0] for step in range(1, 601)] == [[2 * step - 1, 2 * step] for step in range(1, 601)]
    assert len({digest for _, digest in killed.values()}) == 600


@pytest.mark.parametrize("steps", [3, 600])
def test_a_disk_that_fills_at_the_steps_file_is_one_warning_and_the_last_write(tmp_path, monkeypatch, caplog, steps):
    recorder, written = opened(tmp_path, 1 << 24), []

    def write_at(file, content, offset):
        written.append(file)
        return len(content) * (file != recorder._steps._file)

    monkeypatch.setattr("hf_sentinel.recording.ring.write_at", write_at)
    for recorder.step in range(1, steps):
        recorder.window([], rng_of(1), [], None, None)
    recorder.end("finished")
    assert written[-1] == recorder._steps._file and len(caplog.records) == 1 and not recorder.working


def test_a_status_keeps_nothing_of_a_longer_one_before_it(tmp_path):
    recorder = opened(tmp_path)
    recorder.step, recorder.split = 7, "eval"
    recorder.mark("data", list(range(1000)))
    assert Record(recorder.path).status == Status(7, "data", 0, "eval", list(range(256)))
    recorder.split, recorder.batch_number = "train", 9
    recorder.mark("forward")
    recorder.advance("backward")
    assert Record(recorder.path).status == Status(7, "backward", 9)
    recorder.end("failed")


def test_a_status_that_is_cut_short_or_overwritten_reads_as_the_start(tmp_path):
    recorder = opened(tmp_path)
    recorder.mark("data", [1, 2, 3])
    recorder.end("failed")
    path = recorder.path / formats.STATUS
    whole = path.read_bytes()
    for damaged in [*(whole[:length] for length in range(len(whole))), bytes(len(whole)), b"\xff" * len(whole)]:
        path.write_bytes(damaged)
        assert Record(recorder.path).status == Status(1, "start", 0)


def test_growing_ahead_overwrites_no_frame_and_leaves_no_padding(tmp_path):
    frames = [bytes([number + 1]) * size for number, size in enumerate([10, 1 << 21, 10, 100_000] * 3 + [100_000] * 30)]
    writer = RingWriter(tmp_path / "ring", 1 << 24)
    for frame in frames:
        writer.write(frame)
    assert list(map(bytes, read_ring(tmp_path / "ring"))) == frames
    writer.close()
    assert (tmp_path / "ring").stat().st_size == writer.written


def test_initial_weights_that_share_memory_are_stored_each_as_it_is(tmp_path):
    model, whole = torch.nn.Module(), torch.arange(12.0).reshape(3, 4)
    views = {"whole": whole, "row": whole[1], "turned": whole.T, "part": torch.arange(9.0)[4:], "none": torch.ones(0)}
    for name, view in views.items():
        model.register_buffer(name, view)
    save_initial(model, Room(tmp_path))
    torch.testing.assert_close(load_file(tmp_path / formats.INITIAL), views)


def test_tensors_of_one_type_come_back_whichever_was_seen_first():
    for tensor in (torch.ones(2, dtype=torch.float64, requires_grad=True), torch.ones(2, dtype=torch.float64)):
        assert torch.equal(decode(BatchEncoder().encode(tensor), tensors=True), tensor)


@pytest.mark.parametrize(
    ("least", "most", "width"),
    [
        (-128, 127, 1), (-129, 0, 2), (0, 128, 2), (-(2**15), 2**15 - 1, 2), (0, 2**16 - 1, 2), (-1, 2**15, 4),
        (-(2**15) - 1, 0, 4), (0, 2**16, 4), (-(2**31), 2**31 - 1, 4), (0, 2**31, 8), (-(2**31) - 1, 0, 8),
        (-(2**63), 2**63 - 1, 8),
    ],
)  # fmt: skip
def test_ids_are_stored_in_the_smallest_type_that_holds_them_and_come_back_as_they_were(least, most, width):
    ids = torch.zeros(128, 8, dtype=torch.int64).T  # Not contiguous, like a slice.
    ids[2, 5], ids[7, 127] = most, least
    content = BatchEncoder().encode(ids)
    assert len(content) // ids.numel() == width
    torch.testing.assert_close(decode(content, tensors=True), ids, rtol=0, atol=0)
    np.testing.assert_array_equal(decode(content), ids.numpy(), strict=True)


@pytest.mark.parametrize("ids", [np.ones(1024, np.int64), torch.ones(1024, dtype=torch.int32)], ids=["numpy", "int32"])
def test_other_integers_keep_their_type(ids):
    np.testing.assert_array_equal(decode(BatchEncoder().encode(ids)), np.asarray(ids), strict=True)
