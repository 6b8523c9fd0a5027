"""One row as a grid: each token with its id, label and mask beneath it."""

from dataclasses import dataclass, field

from rich.cells import cell_len, set_cell_size

from hf_sentinel.messages import printable
from hf_sentinel.report.text import paint

_WIDEST_TOKEN = 24
_CONTEXT = 24
"""Tokens kept at each end of a long row, and on each side of a fault."""
_SHOWN_WHOLE = 256
_MOST_FAULTS = 8


@dataclass(kw_only=True)
class TokenGrid:
    title: str
    columns: list[str]
    tokens: list[str] | None
    """None without a tokenizer."""
    lines: dict[str, list[str]]
    supervised: set[int] = field(default_factory=set)
    faults: set[int] = field(default_factory=set)

    @property
    def length(self) -> int:
        return max(map(len, self.lines.values()))


def render(grid: TokenGrid, *, color: bool, width: int, whole: bool = False) -> str:
    lines = {"position": [str(i) for i in range(grid.length)]}
    lines |= {"token": grid.tokens} if grid.tokens is not None else {}
    lines |= grid.lines
    margin = max(map(cell_len, lines)) + 2
    out = [paint(printable(grid.title), "bold", color)]
    shown = 0
    for start, end in _spans(grid, whole):
        if start > shown:
            out += [paint(f"… {start - shown:,} tokens left out (--all shows them)", "dim", color), ""]
        shown = end
        block: list[tuple[int, int, list[str]]] = []
        for position in range(start, end):
            cells = [_cell(values[position]) if position < len(values) else "" for values in lines.values()]
            size = max(map(cell_len, cells))
            if block and margin + sum(used + 1 for _, used, _ in block) + size > width:
                out += _block(grid, list(lines), block, margin, color)
                block = []
            block.append((position, size, cells))
        out += _block(grid, list(lines), block, margin, color)
    return "\n".join(out)


def _cell(text: str) -> str:
    text = printable(text).replace(" ", "·")
    return text if cell_len(text) <= _WIDEST_TOKEN else set_cell_size(text, _WIDEST_TOKEN - 1) + "…"


def _spans(grid: TokenGrid, whole: bool) -> list[tuple[int, int]]:
    if whole or grid.length <= _SHOWN_WHOLE:
        return [(0, grid.length)]
    first_faults = sorted(fault for fault in grid.faults if fault - 1 not in grid.faults)[:_MOST_FAULTS]
    spans: list[tuple[int, int]] = []
    for centre in [0, *first_faults, grid.length]:
        start, end = max(centre - _CONTEXT, 0), min(centre + _CONTEXT, grid.length)
        if spans and start <= spans[-1][1]:
            start = spans.pop()[0]
        spans.append((start, end))
    return spans


def _block(
    grid: TokenGrid, names: list[str], block: list[tuple[int, int, list[str]]], margin: int, color: bool
) -> list[str]:
    out = []
    for index, name in enumerate(names):
        line = paint(set_cell_size(printable(name), margin), "frame", color)
        for position, size, cells in block:
            style = "error" if position in grid.faults else "ok" if position in grid.supervised else "dim"
            line += paint(cells[index], style, color) + " " * (size - cell_len(cells[index]) + 1)
        out.append(line.rstrip())
    carets = "".join(("^" if position in grid.faults else " ") * size + " " for position, size, _ in block).rstrip()
    return [*out, " " * margin + paint(carets, "error", color), ""] if carets else [*out, ""]
