"""Draws kernels as SVG: a frame for each, with its operators from the reads down, and its loop shaded."""

from collections import defaultdict
from collections.abc import Sequence
from xml.sax.saxutils import escape

from tilec.superopt.terms import READS, Stage, Term, View, is_number
from tilec.superopt.tiling import Tiling

_COLUMN, _ROW, _BOX_WIDTH, _BOX_HEIGHT, _MARGIN, _TITLE = 190, 66, 164, 40, 20, 48
_CHARACTER = 7.3
_FILLS = {"memory": "#dbeafe", "accumulator": "#fde68a", "operator": "#ffffff"}
_HEAD = (
    '<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" font-family="monospace" '
    'font-size="12"><rect width="{0}" height="{1}" fill="#ffffff"/><marker id="tip" viewBox="0 0 8 8" refX="8" '
    'refY="4" markerWidth="7" markerHeight="7" orient="auto"><path d="M0 0L8 4L0 8z" fill="#64748b"/></marker>'
)
Box = Term | View


def draw(tilings: Sequence[Tiling]) -> str:
    frames, width, top = [], 0, _MARGIN
    for number, tiling in enumerate(tilings, 1):
        shapes, frame_width, height = _frame(f"kernel {number}: {tiling.blocks} blocks; {tiling}", tiling)
        frames.append(f'<g transform="translate({_MARGIN} {top})">\n{shapes}\n</g>')
        width, top = max(width, frame_width), top + height + _MARGIN
    return "\n".join([_HEAD.format(width + 2 * _MARGIN, top), *frames, "</svg>\n"])


def _frame(title: str, tiling: Tiling) -> tuple[str, int, int]:
    terms = [term for term in tiling.kernel.terms if not is_number(term)]
    sources: dict[Box, list[Term]] = {term: [arg for arg in term.args if arg in terms] for term in terms}
    depths: dict[Box, int] = {}
    for term in terms:
        earlier = [depths[other] for other in terms if other.stage < term.stage] + [depths[s] for s in sources[term]]
        depths[term] = 1 + max(earlier, default=-1)
    for view, term in tiling.kernel.stores:
        sources[view], depths[view] = [term], 1 + max(depths[each] for each in terms)
    rows: dict[int, list[Box]] = defaultdict(list)
    for box, depth in depths.items():
        rows[depth].append(box)
    width = max(_COLUMN * max(map(len, rows.values())), round(len(title) * _CHARACTER)) + 2 * _MARGIN
    height = _TITLE + _ROW * len(rows)

    columns: dict[Box, float] = {}
    for _, row in sorted(rows.items()):
        row.sort(key=lambda box: sum(columns[each] for each in sources[box]) / max(len(sources[box]), 1))
        columns |= {box: width / 2 + (place - (len(row) - 1) / 2) * _COLUMN for place, box in enumerate(row)}
    tops = {box: _TITLE + _ROW * depth for box, depth in depths.items()}

    shapes = [f'<rect width="{width}" height="{height}" rx="8" fill="#f8fafc" stroke="#334155"/>']
    shapes.append(f'<text x="{_MARGIN}" y="24" font-weight="bold">{escape(title)}</text>')
    if looped := [tops[term] for term in terms if term.stage == Stage.LOOP]:
        top, span = min(looped) - 10, max(looped) - min(looped) + _BOX_HEIGHT + 20
        shapes.append(f'<rect x="8" y="{top}" width="{width - 16}" height="{span}" rx="8" fill="#dcfce7"/>')
        shapes.append(f'<text x="14" y="{top + span - 6}" fill="#166534">loop</text>')
    for box, source in [(each, source) for each in sources for source in sources[each]]:
        x0, y0, x1, y1 = columns[source], tops[source] + _BOX_HEIGHT, columns[box], tops[box]
        # The edge bends around the rows between.
        bend = _COLUMN * 0.7 * (depths[box] - depths[source] > 1) * (1 if x0 > width / 2 else -1)
        path = f"M{x0:g} {y0}C{x0 + bend:g} {y0 + 18} {x1 + bend:g} {y1 - 18} {x1:g} {y1}"
        shapes.append(f'<path d="{path}" fill="none" stroke="#64748b" marker-end="url(#tip)"/>')
    shapes += [_box(box, sources[box], tiling, columns[box], tops[box]) for box in depths]
    return "\n".join(shapes), width, height


def _box(box: Box, sources: list[Term], tiling: Tiling, x: float, y: int) -> str:
    term = sources[0] if isinstance(box, View) else box
    if isinstance(box, View):
        label, kind = f"store {box.array}", "memory"
    elif term.op in READS:
        label, kind = f"{term.op} {term.detail.array}", "memory"
    else:
        label = " ".join([term.op, *filter(None, [term.detail]), *(str(arg) for arg in term.args if is_number(arg))])
        kind = "accumulator" if term.op.startswith("accumulate") else "operator"
    shape = " × ".join(f"{axis}:{tiling.lengths(term.stage)[axis]}" for axis in sorted(term.axes))
    most = int(_BOX_WIDTH / _CHARACTER)
    shown = label if len(label) <= most else f"{label[: most - 1]}…"
    return (
        f'<g text-anchor="middle"><title>{escape(label)}</title><rect x="{x - _BOX_WIDTH / 2:g}" y="{y}" '
        f'width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="5" fill="{_FILLS[kind]}" stroke="#334155"/>'
        f'<text x="{x:g}" y="{y + 16}">{escape(shown)}</text>'
        f'<text x="{x:g}" y="{y + 32}" fill="#475569" font-size="10">{escape(shape)}</text></g>'
    )
