"""Says which rank on which machine a verdict is about, and where to look if these records cannot tell."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from hf_sentinel.diagnosis.crash import Crash
from hf_sentinel.messages import listed
from hf_sentinel.recording.folder import RunFolder
from hf_sentinel.recording.record import Record
from hf_sentinel.report import Diagnosis
from hf_sentinel.report.text import shell_word

_UNKNOWN_HOST = "another machine"


def attributed(diagnosis: Diagnosis, crash: Crash, crashes: list[Crash], records: list[Record]) -> Diagnosis:
    """Give the diagnosis of one of the first `crashes` its rank and host, as far as those are known."""
    meta, evidence = crash.record.meta, list(diagnosis.evidence)
    if meta.ranks == 1:
        return diagnosis
    alike = [one.record for one in crashes if one.known == crash.known]
    if crash.known == "rank" or diagnosis.rows:
        if (others := set(records).difference(alike)) and not crash.failure.from_outside:
            what = "fell behind; {} only waited" if crash.kind == "hang" else "failed first; {} ended because of it"
            evidence.append(f"{ranks_of([crash.record])} {what.format(ranks_of(others))}")
        return replace(diagnosis, host=meta.host, evidence=evidence)
    if not crash.failure.from_outside:
        evidence.append(f"{ranks_of(alike)} may have failed first, or only because another rank had")
    found = replace(diagnosis, rank=None, host=meta.host if crash.known == "host" else None, evidence=evidence)
    if found.host or found.verdict != "inconclusive":
        return found
    found = replace(found, suspects=[])
    if missing := missing_ranks(records):
        folder, hosts = (
            shell_word(RunFolder(crash.record.path.parents[1]).output_dir),
            listed(dict.fromkeys(missing.values())),
        )
        cause = f"the ranks here only waited, or were ended; look on {hosts}"
        cause = cause if crash.failure.from_outside else f"no cause was proven, and it may lie on {hosts}"
        return replace(found, cause=cause, next=f"hf-sentinel diagnose {folder}  # on {hosts}, or with its folder too")
    if crash.kind == "peer":
        cause = "every rank was waiting for the others, so the network or a device failed, or their collectives differ"
        return replace(found, cause=cause, next="hf-sentinel doctor  # on each machine; then run with NCCL_DEBUG=INFO")
    return found


def missing_ranks(records: list[Record]) -> dict[int, str]:
    """Return the host of each rank whose record is not among these."""
    if not (missing := set(range(records[0].meta.ranks)).difference(record.meta.rank for record in records)):
        return {}
    hosts = next((record.hosts for record in records if missing <= record.hosts.keys()), records[0].hosts)
    return {rank: hosts.get(rank, _UNKNOWN_HOST) for rank in sorted(missing)}


def coverage(records: list[Record]) -> list[str]:
    """Return a note on the ranks that have a record here, unless all do."""
    missing = missing_ranks(records)
    return [f"these records are of {ranks_of(records)}; there is none here of {_named(missing)}"] if missing else []


def ranks_of(records: Iterable[Record]) -> str:
    return _named({record.meta.rank: record.meta.host for record in records})


def _named(hosts: dict[int, str]) -> str:
    by_host = defaultdict(list)
    for rank, host in sorted(hosts.items()):
        by_host[host].append(rank)
    names = [f"rank{'s' * (len(ranks) > 1)} {listed(ranks, 8)} on {host}" for host, ranks in by_host.items()]
    return " and ".join(names if len(names) <= 4 else [*names[:3], f"those on {len(names) - 3} more machines"])
