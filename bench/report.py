"""Figures as a Markdown table and an SVG chart."""

_COLOURS = {"Airlock": "#d9480f"}


def _figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def table(figures):
    names = list(dict.fromkeys(name for row in figures.values() for name in row))
    ratios = any("nginx" in row and "/s" in label for label, row in figures.items())
    lines = [["Measure", *names, *["Airlock / nginx"] * ratios], ["---", *["---:"] * (len(names) + ratios)]]
    for label, row in figures.items():
        compared = label.endswith("/s") and {"nginx", "Airlock"} <= row.keys()
        ratio = [f"{row['Airlock'] / row['nginx']:.2f}" if compared else ""] * ratios
        lines.append([label, *(_figure(row[name]) if name in row else "" for name in names), *ratio])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(figures):
    """One panel for each measure, each to its own linear scale."""
    parts, y = [], 10
    for label, row in figures.items():
        parts.append(f'<text x="10" y="{y + 14}" font-weight="bold">{label}</text>')
        for name, value in row.items():
            y, width = y + 22, max(1, 440 * value / max(row.values()))
            parts.append(
                f'<text x="80" y="{y + 13}" text-anchor="end">{name}</text>'
                f'<rect x="88" y="{y}" width="{width:.0f}" height="17" fill="{_COLOURS.get(name, "#adb5bd")}"/>'
                f'<text x="{94 + width:.0f}" y="{y + 13}">{_figure(value)}</text>'
            )
        y += 34
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="620" height="{y}" font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
