"""Draws docs/peers.svg from the first table of docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
LEFT, TOP, ROW, UNIT = 110, 52, 20, 380


def ratios() -> list[tuple[str, float]]:
    table = (DOCS / "performance.md").read_text().split("Against the faster peer |")[1].split("\n\n")[0]
    rows = re.findall(r"^\| `?([\w ]+?)`? \|.* ([\d.]+) \|$", table, re.MULTILINE)
    *workloads, mean = [(name, float(ratio)) for name, ratio in rows]
    return [*sorted(workloads, key=lambda row: row[1]), mean]


def picture(rows: list[tuple[str, float]]) -> str:
    width = LEFT + round(UNIT * max(1.2, *(ratio for _, ratio in rows))) + 50
    bottom = TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 10}" style="font:12px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-size="14">The time of a training step. Shorter is faster.</text>',
        f'<text x="{LEFT + UNIT}" y="{TOP - 10}" text-anchor="middle">the faster of eager PyTorch and JAX</text>',
        f'<path d="M{LEFT + UNIT} {TOP - 5}V{bottom}" stroke="black" stroke-dasharray="4"/>',
    ]
    for number, (name, ratio) in enumerate(rows):
        y, length = TOP + ROW * number, round(UNIT * ratio)
        colour = "#333" if number == len(rows) - 1 else "#2b6cb0" if ratio <= 1 else "#c05621"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="15" fill="{colour}"/>',
            f'<text x="{LEFT + length + 5}" y="{y + 12}">{ratio:.2f}</text>',
        ]
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    (DOCS / "peers.svg").write_text(picture(ratios()))
