"""Loads formatter samples: a command, its exit code and its output. Kept lines start with |, hidden ones with -."""

from dataclasses import dataclass
from pathlib import Path

from squeezr_addons.compression import formatters

SAMPLE_DIRECTORY = Path(formatters.__file__).with_name("samples")


@dataclass
class Sample:
    name: str
    command: str
    exit_code: int
    is_recorded: bool
    lines: list[str]
    hidden_indexes: set[int]

    @property
    def text(self):
        return "\n".join(self.lines) + "\n"


def load_sample(name):
    command, status, *marked_lines = (
        (SAMPLE_DIRECTORY / f"{name}.txt").read_text(encoding="utf-8").rstrip("\n").split("\n")
    )
    exit_code, origin = status.removeprefix("exit ").split(", ")
    hidden_indexes = {index for index, line in enumerate(marked_lines) if line[0] == "-"}
    return Sample(
        name, command[2:], int(exit_code), origin == "recorded", [line[1:] for line in marked_lines], hidden_indexes
    )


SAMPLES = [load_sample(path.stem) for path in sorted(SAMPLE_DIRECTORY.glob("*.txt"))]
