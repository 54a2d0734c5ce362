"""Raw measurements, a line of JSON for each. Of several for the same run, the last counts."""

import json
from pathlib import Path


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path

    def lines(self) -> dict[tuple[str, str, int], dict]:
        lines = map(json.loads, self.path.read_text().splitlines() if self.path.exists() else [])
        return {(line["measure"], line["tool"], line["round"]): line for line in lines}

    def get(self, measure: str, tool: str, round_: int) -> dict | None:
        return self.lines().get((measure, tool, round_))

    def rounds(self, measure: str, tool: str) -> dict[int, dict]:
        return {key[2]: line for key, line in sorted(self.lines().items()) if key[:2] == (measure, tool)}

    def add(self, measure: str, tool: str, round_: int, figures: dict) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"measure": measure, "tool": tool, "round": round_} | figures) + "\n")
