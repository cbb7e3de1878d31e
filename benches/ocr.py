"""Renders pages, and has the `ocr` example and RapidOCR on ONNX Runtime read them, with 8 in flight.

pip install rapidocr-onnxruntime pillow
python benches/ocr.py FONT.ttf...
"""

import argparse
import importlib
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from racing import THREADS, built, figure, print_table

rapidocr = importlib.import_module("rapidocr_onnxruntime")
Image, ImageDraw, ImageFont = (importlib.import_module(f"PIL.{name}") for name in ["Image", "ImageDraw", "ImageFont"])

# The pages of one turn, each as its lines, and the seconds that the turn took.
Turn = tuple[list[list[str]], float]


def render(path: Path, fonts: Sequence[Path], seed: int) -> list[str]:
    """Writes a page of words from the licence. Every fourth is a little askew. It gives the lines."""
    dice = random.Random(seed)
    licence = (Path(__file__).resolve().parents[1] / "LICENSE-APACHE").read_text()
    words = [word for word in licence.split() if word.isalpha() and word.islower()]
    font, page = ImageFont.truetype(dice.choice(fonts), 26), Image.new("RGB", (800, 1056), "white")
    lines = []
    for top in range(60, 980, 56):
        start = dice.randrange(len(words) - 9)
        line = words[start : start + dice.randint(2, 9)]
        while font.getlength(" ".join(line)) > 680:
            line.pop()
        lines.append(" ".join(line))
        ImageDraw.Draw(page).text((60, top), lines[-1], fill="black", font=font)
    page.rotate(2 if seed % 4 == 3 else 0, Image.Resampling.BICUBIC, fillcolor="white").save(path)
    return lines


def peer(pages: Sequence[Path], callers: int, threads: int) -> Callable[[], Turn]:
    reader = rapidocr.RapidOCR(intra_op_num_threads=threads)
    reader(pages[0])

    def turn() -> Turn:
        start = time.perf_counter()
        with ThreadPoolExecutor(callers) as pool:
            texts = list(pool.map(lambda page: [text for _, text, _ in reader(page)[0] or []], pages))
        return texts, time.perf_counter() - start

    return turn


def ours(program: Path, pages: Sequence[Path]) -> Turn:
    models = Path(str(rapidocr.__file__)).with_name("models")
    *texts, rate = ("\n" + subprocess.check_output([program, models, *pages], text=True)).split("\n== ")[1:]
    return [text.splitlines()[1:] for text in texts], len(pages) / float(rate.split()[0])


def lines_in_common(one: Sequence[list[str]], other: Sequence[list[str]], ignored: str = "") -> int:
    """How many of the lines of each page the other reading has too, but for the characters that are ignored."""
    bare = str.maketrans("", "", ignored)
    pages = zip(one, other, strict=True)
    return sum(line.translate(bare) in [it.translate(bare) for it in theirs] for own, theirs in pages for line in own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fonts", type=Path, nargs="+")
    parser.add_argument("--pages", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bin", type=Path, help="the example, if it is built already")
    args = parser.parse_args()
    program = args.bin or built("--example", "ocr")
    with tempfile.TemporaryDirectory() as folder:
        pages = [Path(folder, f"{number}.png") for number in range(args.pages)]
        printed = [render(page, args.fonts, seed) for seed, page in enumerate(pages)]
        contestants: dict[str, Callable[[], Turn]] = {
            "RapidOCR, one page at a time on all cores": peer(pages, 1, THREADS),
            "RapidOCR, a page for each core": peer(pages, THREADS, 1),
            "RapidOCR, 8 pages in flight": peer(pages, 8, 1),
            "ringmail, 8 pages in flight": lambda: ours(program, pages),
        }
        rounds = [[turn() for turn in contestants.values()] for _ in range(args.rounds)]

    times = [statistics.median(seconds for _, seconds in turns) for turns in zip(*rounds, strict=True)]
    total = sum(map(len, printed))
    table = [["", "Pages a second", "Our lead", f"Lines right, of {total}", "The same, spaces aside"]]
    for name, seconds, (texts, _) in zip(contestants, times, rounds[0], strict=True):
        right = [str(lines_in_common(printed, texts, ignored)) for ignored in ["", " "]]
        table.append([name, figure(len(pages) / seconds), f"{seconds / times[-1]:.2f}x", *right])
    print_table(iter(table))
    theirs, own = rounds[0][0][0], rounds[0][-1][0]
    same, nearly = (lines_in_common(theirs, own, ignored) for ignored in ["", " "])
    print(f"Of RapidOCR's {sum(map(len, theirs))} lines we read {same} the same, and {nearly} with spaces aside.")


if __name__ == "__main__":
    main()
