"""Classes the Xid codes of a kernel log by the action that NVIDIA's catalogue gives for each.

The catalogue is at https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html, and this follows it as of
October 2025. A code that it lists as unused, or without an action, is treated like one that it does not have.
"""

import re
from collections import defaultdict
from enum import Enum

from hf_sentinel.messages import listed
from hf_sentinel.report import Check


class Remedy(Enum):
    """Says what a code calls for, gravest first. A value completes a sentence about the code."""

    REBOOT = "the machine must be restarted"
    RESET = "the GPU must be reset"
    SERVICE = "the machine needs service"
    UNKNOWN = "its meaning is not known here, so it may be grave"
    RESTART = "the job must be restarted, and the GPU reported if it recurs"
    PROGRAM = "a program's own fault is the usual cause"
    WATCH = "nothing need be done unless it recurs"


_CODES = {
    Remedy.REBOOT: [79, 151],
    Remedy.RESET: [46, 48, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, *range(143, 151), 155, 156, 158, 171, 172],
    Remedy.SERVICE: [54, 78, 142, 159],
    Remedy.RESTART: [
        8, 39, 40, 41, 60, 68, 70, 71, 72, 75, 76, 77, *range(82, 87), 88, 89, 94,
        *range(96, 106), *range(126, 136), 139,
    ],
    Remedy.PROGRAM: [11, 13, 25, 31, 32, 37, 43, 45, 69, 80, 137],
    Remedy.WATCH: [38, 44, 63, 66, 67, 92, 93, 106, 107, 121, 141, 152, 153, 157, 160, 161],
}  # fmt: skip
_REMEDIES = {code: remedy for remedy, codes in _CODES.items() for code in codes}
_SUBJECTS = {
    "ECC": (48, 63, 64, 92, 94, 95, 140, 171, 172), "NVLink": (74, 136, 137, *range(144, 151), 155),
    "firmware": (62, 119, 120), "off the bus": (79,), "power cable": (54,), "start-up": (143,),
}  # fmt: skip
_GRADED = range(144, 151)
"""The line of one of these NVLink codes says whether the error was fatal, as does that of an NVSwitch's SXid."""
_RECOVERY = 154
"""The line of this code names the action that the driver asks for, after some other code."""
_LINE = re.compile(r"\b(S?Xid) \([^)]*\): (\d{1,6})\b(.*)")


def judge_kernel_log(log: str) -> Check:
    if not log.strip():
        return Check(
            name="xid", status="unchecked", detail="the kernel log cannot be read here", fix="sudo dmesg | grep Xid"
        )
    said: dict[tuple[str, int], set[str]] = defaultdict(set)
    for kind, code, words in _LINE.findall(log):
        said[kind, int(code)].add(words)
    if re.search(r"NVRM: .*fallen off the bus", log):  # The driver does not always give this its code.
        said["Xid", 79].add("")
    found: dict[Remedy, list[str]] = {remedy: [] for remedy in Remedy}
    for (kind, code), lines in sorted(said.items()):
        about = [f" ({subject})" for subject, codes in _SUBJECTS.items() if code in codes and kind == "Xid"]
        found[_remedy(kind, code, "\n".join(lines))].append(f"{kind} {code}{''.join(about)}")
    detail = "; ".join(f"{listed(names)}: {remedy.value}" for remedy, names in found.items() if names)
    if any(names for remedy, names in found.items() if remedy not in (Remedy.PROGRAM, Remedy.WATCH)):
        fix = "move the job, and give these codes to whoever looks after the machine"
        return Check(name="xid", status="problem", detail=f"since the machine started, {detail}", fix=fix)
    return Check(name="xid", status="ok", detail=detail or "none in the kernel log")


def _remedy(kind: str, code: int, lines: str) -> Remedy:
    if kind == "SXid" or code in _GRADED:
        grades = {not mild for mild in re.findall(r"(?i)\b(non-?)?fatal\b", lines)}
        if grades:
            return Remedy.RESET if True in grades else Remedy.WATCH
    if kind == "Xid" and code == _RECOVERY and (asked := set(re.findall(r" to 0x\w+ \(([^)]*)\)", lines))):
        if asked == {"None"}:
            return Remedy.WATCH
        return Remedy.REBOOT if any("Reboot" in action for action in asked) else Remedy.RESET
    return _REMEDIES.get(code, Remedy.UNKNOWN) if kind == "Xid" else Remedy.UNKNOWN
