"""Progress bars. They show only on a terminal, so that logs and cron mail stay clean."""

from typing import Self

from rich import progress
from rich.console import Console

from serupa.app.cli.output import escape_control_characters


class ProgressBars:
    """A `ProgressReporter` that shows a bar for each unfinished stage."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._tasks_by_stage: dict[str, progress.TaskID] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage not in self._tasks_by_stage:
            description = escape_control_characters(stage)
            self._tasks_by_stage[stage] = self._bars.add_task(description, total=total)
        self._bars.update(self._tasks_by_stage[stage], completed=done, total=total)
        if done >= total:
            self._bars.remove_task(self._tasks_by_stage.pop(stage))
