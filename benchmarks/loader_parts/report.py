"""The rates as a Markdown table and as a chart."""

from html import escape

OURS = "airflow-torch"
LIMIT = "in-memory index_select"

Rates = dict[str, dict[str, float]]  # workload, then loader: rows a second

_LABELS, _PANEL, _BAR, _ROW = 170, 220, 160, 24


def table(rates: Rates) -> str:
    lines = [f"| Loader | {' | '.join(rates)} |", "|---|" + "--:|" * len(rates)]
    for name in next(iter(rates.values())):
        cells = [
            f"{by[name] / 1000:,.0f}" + ("" if name == OURS else f" ({by[OURS] / by[name]:.2f}x)")
            for by in rates.values()
        ]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(rates: Rates) -> str:
    names = list(next(iter(rates.values())))
    width, height = _LABELS + _PANEL * len(rates), 40 + _ROW * len(names)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LABELS - 10}" y="20" text-anchor="end" font-weight="bold">Million rows a second</text>',
    ]
    for row, name in enumerate(names):
        parts.append(
            f'<text x="{_LABELS - 10}" y="{45 + _ROW * row}" text-anchor="end">{escape(name)}</text>'
        )
    for panel, (workload, by) in enumerate(rates.items()):
        left = _LABELS + _PANEL * panel
        parts.append(f'<text x="{left}" y="20" font-weight="bold">{workload}</text>')
        for row, name in enumerate(names):
            length, top = _BAR * by[name] / max(by.values()), 32 + _ROW * row
            colour = "#0b6bcb" if name.startswith(OURS) else "#d5d9de" if name == LIMIT else "#8a939d"
            parts.append(f'<rect x="{left}" y="{top}" width="{length:.1f}" height="17" fill="{colour}"/>')
            parts.append(f'<text x="{left + length + 5:.1f}" y="{top + 13}">{by[name] / 1e6:.2f}</text>')
    return "\n".join([*parts, "</svg>\n"])
