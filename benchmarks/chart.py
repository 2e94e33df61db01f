"""The int8 ratios as an SVG bar chart, written directly so that it needs no plotting library."""

from collections.abc import Sequence
from html import escape

from benchmarks.comparison import Row, mean_ratio

WIDTH, LABELS_WIDTH, BARS_WIDTH, TOP, ROW_HEIGHT, BAR_HEIGHT = 860, 250, 400, 64, 28, 18
INK, FAINT, WIN, LOSS = "#1f2328", "#656d76", "#0969da", "#cf222e"


def _text(x: float, y: float, content: str, anchor: str = "start", colour: str = INK, size: int = 13) -> str:
    return (
        f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{colour}" font-size="{size}">{escape(content)}</text>'
    )


def _upright(x: float, top: float, bottom: float, style: str) -> str:
    return f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{top}" y2="{bottom}" {style}/>'


def render_chart(rows: Sequence[Row], subtitle: str) -> str | None:
    """None when no int8 case has both a fourfold and a peer figure."""
    bars = [
        (row, row.ratio, row.case.int8_target, row.peer.variant.name)
        for row in rows
        if row.precision == "int8" and row.case.int8_target and row.ratio and row.peer
    ]
    if not bars:
        return None
    scale = BARS_WIDTH / max(max(ratio, target) for _, ratio, target, _ in bars)
    bottom, mean = TOP + ROW_HEIGHT * len(bars), mean_ratio([row for row, *_ in bars])
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        _text(16, 26, f"fourfold int8 over the fastest peer: {mean:.2f}x (geometric mean)", size=16),
        _text(16, 46, subtitle, colour=FAINT),
    ]
    for index, (row, ratio, target, peer) in enumerate(bars):
        top = TOP + ROW_HEIGHT * index
        size = f'width="{ratio * scale:.1f}" height="{BAR_HEIGHT}"'
        shapes += [
            _text(LABELS_WIDTH - 10, top + 14, row.case.title, anchor="end"),
            f'<rect x="{LABELS_WIDTH}" y="{top}" {size} fill="{WIN if ratio >= 1 else LOSS}"/>',
            _upright(LABELS_WIDTH + target * scale, top - 2, top + BAR_HEIGHT + 2, f'stroke="{INK}" stroke-width="2"'),
            _text(LABELS_WIDTH + max(ratio, target) * scale + 8, top + 14, f"{ratio:.2f}x {peer}"),
        ]
    shapes += [
        _upright(LABELS_WIDTH + scale, TOP - 6, bottom, f'stroke="{FAINT}" stroke-dasharray="4 3"'),
        _text(LABELS_WIDTH, bottom + 18, "Dashed line: level with the peer. Solid marks: targets.", colour=FAINT),
    ]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 32}" font-family="sans-serif">'
    return "\n".join([opening, *shapes, "</svg>\n"])
