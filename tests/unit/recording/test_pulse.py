import threading
import time
from contextlib import suppress

import msgspec

from hf_sentinel.ranks import Ranks
from hf_sentinel.recording import formats, pulse, status


def test_a_stall_is_noted_with_its_stack_and_kept_until_two_steps_later(tmp_path, monkeypatch):
    for name in ("_TICK", "_SHORTEST_STALL", "SECONDS"):
        monkeypatch.setattr(pulse, name, 0.02)

    def stand_at(step):
        (tmp_path / formats.STATUS).write_bytes(status.HEADER.pack(status.CODES["forward"], step, step, 0))

    def wait_until(condition):
        for _ in range(6000):
            time.sleep(0.005)
            with suppress(msgspec.DecodeError):  # It is being written.
                if condition(found := msgspec.json.decode((tmp_path / formats.PULSE).read_bytes(), type=formats.Pulse)):
                    return found
        raise TimeoutError

    ranks, moving = Ranks(), []
    monkeypatch.setattr(ranks, "collectives", lambda: 7)
    stand_at(3)
    writer = pulse.PulseWriter(tmp_path, ranks, lambda: moving and object())
    stall = wait_until(lambda found: found.stall).stall
    assert (stall.status.step, stall.collectives) == (3, 7) and "in wait_until" in stall.stack
    moving.append(True)
    stand_at(4)
    assert wait_until(lambda found: found.status and found.status.step == 4).stall
    stand_at(5)
    assert wait_until(lambda found: found.status and found.status.step == 5).stall is None
    writer.stop()
    for thread in threading.enumerate():
        if thread.name == "hf-sentinel-pulse":
            thread.join(30)
            assert not thread.is_alive()
