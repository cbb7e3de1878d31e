"""Draws efficiency against op size as an SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

WIDTH, HEIGHT = 720, 380
LEFT, RIGHT, TOP, BOTTOM = 64, 560, 44, 324
COLOURS = ["#c2410c", "#1d4ed8", "#0f766e", "#7e22ce", "#57534e"]


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def line(points: Sequence[tuple[float, float]], colour: str, width: float = 1) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def draw(title: str, sizes_us: Sequence[float], series: Mapping[str, Sequence[float | None]]) -> str:
    """Each series has an efficiency from 0 to 1 for each size, or None. The first is drawn boldest."""

    def x_of(size: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(size / sizes_us[0]) / math.log(sizes_us[-1] / sizes_us[0])

    def y_of(share: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * share

    parts = [f"<title>{escape(title)}</title>", '<rect width="100%" height="100%" fill="white"/>']
    parts += [text(LEFT, TOP - 20, title, "start"), text((LEFT + RIGHT) / 2, BOTTOM + 42, "Time of one op, µs")]
    for share in (0, 0.25, 0.5, 0.75, 1):
        parts.append(line([(LEFT, y_of(share)), (RIGHT, y_of(share))], "#d6d3d1"))
        parts.append(text(LEFT - 8, y_of(share) + 4, f"{share:.0%}", "end"))
    parts += [text(x_of(size), BOTTOM + 20, f"{size:g}") for size in sizes_us]
    for number, (name, shares) in reversed(list(enumerate(series.items()))):
        colour, width, key_y = COLOURS[number % len(COLOURS)], 1.5 if number else 3, TOP + 22 * number
        points = [(x_of(size), y_of(share)) for size, share in zip(sizes_us, shares, strict=True) if share is not None]
        parts += [line(points, colour, width), line([(RIGHT + 16, key_y), (RIGHT + 40, key_y)], colour, width)]
        parts.append(text(RIGHT + 46, key_y + 4, name, "start"))
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f"<svg {frame}>", *parts, "</svg>", ""])
