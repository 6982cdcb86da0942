"""Writes made-up pump readings for three hosts, each saved in its own way, into a folder."""

import csv
import random
import sys
from pathlib import Path

COLUMNS = ["time", "pump", "rpm", "temperature", "vibration", "pressure", "state"]
PUMPS = {"P-100": 0.0, "P-200": 8.0, "Z-9": -6.0}  # how much warmer each kind runs
STATES = ["normal", "worn bearing", "blocked", "dry"]


def reading(chance: random.Random, minute: int, states: list[str]) -> dict[str, object]:
    pump, state = chance.choice([*PUMPS]), chance.choices(states, [3] + [1] * (len(states) - 1))[0]
    rpm = chance.uniform(900, 3000)
    heat = {"worn bearing": 6, "dry": 12}.get(state, 0)
    flow = {"blocked": 1.4, "dry": 0.5}.get(state, 1)
    shake = {"worn bearing": 1.8, "dry": 1.2}.get(state, 1)
    return {
        "time": f"2026-03-{1 + minute // 1440:02} {minute // 60 % 24:02}:{minute % 60:02}",
        "pump": pump,
        "rpm": round(rpm),
        "temperature": round(chance.gauss(30 + rpm / 100 + PUMPS[pump] + heat, 3), 1),
        "vibration": round(shake * rpm / 1000 * chance.lognormvariate(0, 0.2), 2),
        "pressure": round(flow * (rpm / 1500) ** 2 * chance.lognormvariate(0, 0.12), 2),
        "state": state,
    } | ({"pressure": ""} if chance.random() < 0.05 else {})


def write(file: Path, rows: int, states: list[str], columns: list[str], separator: str) -> None:
    chance = random.Random(file.stem)
    with file.open("w", newline="") as text:
        writer = csv.writer(text, delimiter=separator)
        writer.writerow(columns)
        for minute in range(rows):
            cells = reading(chance, minute, states)
            mark = "," if separator == ";" else "."
            writer.writerow(str(cells[column]).replace(".", mark) for column in columns)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "gateway.csv", 20_000, STATES[:3], COLUMNS, ",")  # has never run dry
    write(folder / "pump-house.csv", 5000, STATES, COLUMNS[::-1], ";")
    write(folder / "roof.csv", 200, STATES, COLUMNS, "\t")
    write(folder / "new.csv", 5, STATES, COLUMNS[:-1], ",")
