"""The speed benchmark's results as a table and a chart.

`rates[workload][product]` lists one rate for each round.
"""

import math
import re
import statistics
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
_COLOURS = ("#d9480f", "#495057", "#868e96", "#1971c2", "#74c0fc")


def ratios(by_product, product, baseline):
    """Each round is compared with the baseline's own, so a slow minute costs both."""
    pairs = zip(by_product[product], by_product[baseline], strict=True)
    return [ours / theirs for ours, theirs in pairs]


def spread(values):
    return f"**{_short(statistics.median(values))}** ({_short(min(values))}–{_short(max(values))})"


def table(rates, units, baseline):
    products = [name for name in next(iter(rates.values())) if name != baseline]
    lines = [
        f"| Workload | {baseline} | {' | '.join(products)} |",
        "|---|--:|" + "--:|" * len(products),
    ]
    for workload, by_product in rates.items():
        cells = [f"{_short(statistics.median(by_product[baseline]))} {units[workload]}"]
        cells += [spread(ratios(by_product, product, baseline)) for product in products]
        lines.append(f"| {workload} | {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(rates, baseline):
    """Bars on a logarithmic axis, which start at the baseline."""
    products = [name for name in next(iter(rates.values())) if name != baseline]
    medians = {
        workload: [statistics.median(ratios(found, name, baseline)) for name in products]
        for workload, found in rates.items()
    }
    logs = [math.log2(value) for row in medians.values() for value in row]
    low, high = math.floor(min(*logs, 0) - 0.4), math.ceil(max(logs) + 0.4)
    step, top = 13 * len(products) + 12, 60
    bottom = top + step * len(medians)

    def x(value):
        return round(90 + (math.log2(value) - low) / (high - low) * 640, 1)

    def text(at_x, at_y, words, anchor="start"):
        return f'<text x="{at_x}" y="{at_y}" text-anchor="{anchor}">{escape(words)}</text>'

    def bar(left, y, width, colour):
        return f'<rect x="{left}" y="{y}" width="{width:.1f}" height="11" fill="{colour}"/>'

    parts = [text(12, 20, f"Speed as a multiple of {baseline} with default flags")]
    for at, name in enumerate(products):
        parts += [bar(12 + 170 * at, 32, 11, _COLOURS[at]), text(28 + 170 * at, 42, name)]
    for power in range(low, high + 1):
        place, colour = x(2**power), "#e9ecef" if power else "#212529"
        parts.append(f'<path d="M{place} {top - 6}V{bottom}" stroke="{colour}"/>')
        parts.append(text(place, bottom + 16, f"{2**power:g}×", "middle"))
    for row, (workload, values) in enumerate(medians.items()):
        parts.append(text(12, top + row * step + step // 2, workload))
        for at, value in enumerate(values):
            y, (left, right) = top + row * step + 13 * at, sorted((x(1), x(value)))
            parts.append(bar(left, y, max(right - left, 1), _COLOURS[at]))
            label = (right + 4, "start") if value >= 1 else (left - 4, "end")
            parts.append(text(label[0], y + 10, _short(value), label[1]))
    size = f'width="760" height="{bottom + 28}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def publish(name, content):
    """Put `content` between the two comments that bear `name` in docs/performance.md."""
    page = DOCS / "performance.md"
    pattern = rf"(<!-- {name} -->\n).*?(<!-- /{name} -->)"
    text = re.sub(
        pattern, lambda found: f"{found[1]}{content}\n{found[2]}", page.read_text(), flags=re.S
    )
    page.write_text(text)


def _short(value):
    if value < 0.1:
        return f"{value:.2g}"
    return f"{value:.2f}" if value < 10 else f"{value:.0f}"
