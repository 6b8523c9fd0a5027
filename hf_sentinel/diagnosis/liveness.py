"""Tells whether a job still runs, from any machine."""

from hf_sentinel.recording.record import Record


def still_running(records: list[Record]) -> list[Record]:
    """Return the ranks that are at work. There are none once a rank has failed, since the rest cannot go on."""
    unfinished = [record for record in records if not (record.ending and record.ending.state == "finished")]
    if any(not record.alive for record in unfinished if record.is_local or record.left_a_trace):
        return []
    return [record for record in unfinished if record.alive]
