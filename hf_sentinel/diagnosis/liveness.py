"""Tells whether a job still runs, from any machine."""

import time

from hf_sentinel.messages import log
from hf_sentinel.recording import pulse
from hf_sentinel.recording.record import Record

_PATIENCE, _LONG_DEAD = 4 * pulse.SECONDS, 2 * 24 * 3600


def still_running(records: list[Record]) -> list[Record]:
    """Return the ranks that are at work. There are none once a rank has failed, since the rest cannot go on."""
    unfinished = [record for record in records if not record.has_finished]
    if any(not record.alive for record in unfinished if record.is_local or record.left_a_trace):
        return []
    if any(record.is_local or not record.pulse for record in unfinished):
        return [record for record in unfinished if record.alive]
    recent = any(time.time() - record.last_sign_of_life < _LONG_DEAD for record in unfinished)
    return unfinished if recent and _moves(unfinished) else []


def _moves(records: list[Record]) -> bool:
    """Watch for a sign of life, which needs no clock but ours."""
    log.info("waiting up to %d s for a sign of life from %s", _PATIENCE, records[0].meta.host)
    before, deadline = [record.vital_signs() for record in records], time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        time.sleep(_PATIENCE / 100)
        if any(record.vital_signs() != signs for record, signs in zip(records, before)):
            return True
    return False
