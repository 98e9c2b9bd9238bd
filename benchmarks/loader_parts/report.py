"""The rates as a Markdown table."""

OURS = "airflow-torch"
LIMIT = "in-memory index_select"

Rates = dict[str, dict[str, float]]  # workload, then loader: rows a second


def table(rates: Rates) -> str:
    lines = [f"| Loader | {' | '.join(rates)} |", "|---|" + "--:|" * len(rates)]
    for name in next(iter(rates.values())):
        cells = [
            f"{by[name] / 1000:,.0f}" + ("" if name == OURS else f" ({by[OURS] / by[name]:.2f}x)")
            for by in rates.values()
        ]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)
