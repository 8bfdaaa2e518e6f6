"""Where a subcommand sends its rows: to the results file, and to the terminal under a progress bar."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich import progress
from rich.console import Console, RenderableType

from fusednorm.bench.output.results import Results

Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True)
class Report:
    results: Results
    console: Console
    bar: progress.Progress

    def show(self, *parts: RenderableType | None) -> None:
        for part in parts:
            if part is not None:
                self.console.print(part)

    def track(self, verb: str, items: Sequence[Item]) -> Iterator[Item]:
        task = self.bar.add_task(verb, total=len(items))
        for item in items:
            self.bar.update(task, description=f"{verb} {item}"[:70])
            yield item
            self.bar.advance(task)
        self.bar.remove_task(task)


def console() -> Console:
    """A console with no markup, since errors are full of brackets. A pipe gets whole lines."""
    return Console(markup=False, highlight=False, width=None if Console().is_terminal else 160)


def progress_bar(terminal: Console) -> progress.Progress:
    return progress.Progress(
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=terminal,
        transient=True,
        refresh_per_second=1,  # Its thread competes with wall-clock timings.
        disable=not terminal.is_terminal,
    )
