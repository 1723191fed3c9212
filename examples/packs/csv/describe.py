"""Reads {"path": ...} on standard input, and prints what the file's columns hold."""

import csv
import json
import sys
from pathlib import Path


def describe(cells: list[str]) -> dict[str, float]:
    filled = [cell for cell in cells if cell.strip()]
    facts = {"blank": len(cells) - len(filled), "distinct": len(set(filled))}
    try:
        numbers = [float(cell) for cell in filled]
        return facts | {"min": min(numbers), "max": max(numbers)}
    except ValueError:
        return facts


def main() -> None:
    path = Path(json.load(sys.stdin)["path"]).resolve()
    if not path.is_relative_to(Path.cwd()):  # an executable is not sandboxed, so it must keep to bounds itself
        sys.exit(f"{path} is outside the workspace.")
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file, restval="")
            names, rows = reader.fieldnames or (), list(reader)
    except (OSError, UnicodeError, csv.Error) as error:
        sys.exit(f"Cannot read {path.name}: {error}")
    columns = {name: describe([row[name] for row in rows]) for name in names}
    print(json.dumps({"rows": len(rows), "columns": columns}))


if __name__ == "__main__":
    main()
