#!/usr/bin/env python3
"""Tunes SmolVLM-256M-Instruct on pictures that are drawn by a rule, and prints its held-out accuracy before and after.

A picture shows a parcel's label: one polygon of random place, size, turn and shade. Red labels go to Paris, green ones
to Rome and blue ones to London. The question lists the cities but not the rule, so the untuned model can only guess,
and so can any model that does not see the picture. An answer is right if it names the label's city and no other.
Further arguments go to `megatrain train`.
"""

import argparse
import json
import random
import subprocess
from pathlib import Path

from PIL import Image, ImageDraw

CITIES = {"red": "Paris", "green": "Rome", "blue": "London"}
"""The colours are in the order of an image's channels."""
QUESTION = "Where does a parcel with this label go: Paris, Rome or London?"
SIDE = 512
UNSPLIT = ["--max-pixels", str(SIDE * SIDE)]


def draw_label(colour: str, draw: random.Random) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), (draw.randint(215, 255),) * 3)
    shade = tuple(draw.randint(150, 230) if each == colour else draw.randint(0, 60) for each in CITIES)
    radius = draw.randint(SIDE // 6, SIDE // 3)
    x, y = (draw.randint(radius, SIDE - radius) for _ in range(2))
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), draw.randint(3, 8), draw.randrange(360), fill=shade)
    return picture


def write_records(path: Path, count: int) -> Path:
    """The colours take turns. The file's name seeds its pictures, so no two files share one."""
    draw = random.Random(path.stem)
    with path.open("w") as file:
        for number in range(count):
            colour, image = list(CITIES)[number % len(CITIES)], f"{path.stem}-{number}.png"
            draw_label(colour, draw).save(path.parent / image)
            question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
            answer = {"role": "assistant", "content": f"It is {colour}, so {CITIES[colour]}."}
            print(json.dumps({"images": [image], "messages": [question, answer]}), file=file)
    return path


def cities_in(text: str) -> list[str]:
    return [city for city in CITIES.values() if city.lower() in text.lower()]


def report_accuracy(name: str, model: str, held_out: Path, args: argparse.Namespace) -> None:
    answers = args.out / f"{name}.jsonl"
    job = ["--model", model, "--data", str(held_out), "--out", str(answers), "--overwrite", *UNSPLIT]
    subprocess.run([args.megatrain, "generate", *job, "--temperature", "0", "--max-new-tokens", "24"], check=True)
    lines = [json.loads(line) for line in answers.read_text().splitlines()]
    named = [cities_in(line["completion"]) for line in lines]
    right = sum(cities == cities_in(line["messages"][-1]["content"]) for cities, line in zip(named, lines, strict=True))
    decided = sum(len(cities) == 1 for cities in named)
    print(f"{name}: {right} of {len(lines)} answers are right, and {decided} name exactly one city", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--megatrain", default="build/bin/megatrain", help="the command (default: %(default)s)")
    add("--out", type=Path, default=Path("runs/pictures"), help="(default: %(default)s)")
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="(default: %(default)s)")
    add("--pictures", type=int, default=90, help="to train on (default: %(default)s)")
    add("--held-out", type=int, default=30, help="pictures to test on (default: %(default)s)")
    args, more = parser.parse_known_args()
    data, run = args.out / "data", args.out / "run"
    data.mkdir(parents=True, exist_ok=True)
    training = write_records(data / "training.jsonl", args.pictures)
    held_out = write_records(data / "held-out.jsonl", args.held_out)

    report_accuracy("before", args.model, held_out, args)
    job = ["--model", args.model, "--data", str(training), "--lora", "16", *UNSPLIT, "--out", str(run), "--overwrite"]
    subprocess.run([args.megatrain, "train", *job, *more], check=True)
    report_accuracy("after", str(run), held_out, args)


if __name__ == "__main__":
    main()
