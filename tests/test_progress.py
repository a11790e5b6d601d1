from io import StringIO
from types import SimpleNamespace

import pytest
from rich.console import Console

from cilbench import progress


@pytest.fixture
def clock(monkeypatch):
    """A manual clock for the progress console. `clock.now` is in seconds."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress.console, "get_time", lambda: clock.now)
    return clock


def test_rate_recovers_after_suspension(clock, capsys):
    with progress.track_progress("Training", 12_000) as advance:
        for step in range(1, 461):
            clock.now += 5000 if step == 400 else 1
            advance(10)
    assert capsys.readouterr().err.splitlines()[-3:] == [
        "Training: 3,650/12,000, 10.0 images/s, 14 min left",
        "Training: 4,000/12,000 images",
        "Training: 4,600/12,000, 10.0 images/s, 12 min left",
    ]


def test_log_lines_follow_initial_delay_and_interval(clock, capsys):
    with progress.track_progress("Reading", 140) as advance:
        for _ in range(70):
            clock.now += 1
            advance(2)
    assert capsys.readouterr().err.splitlines() == [
        "Reading: 10/140, 2.0 images/s, 65 s left",
        "Reading: 130/140, 2.0 images/s, 5 s left",
    ]


@pytest.mark.parametrize(("total", "expected"), [(100, "40/100, 4.0 MB/s, 15 s left"), (0, "40 MB")])
def test_status_after_first_step(clock, capsys, total, expected):
    with progress.track_progress("cub.zip", total, "MB") as advance:
        clock.now += 10
        advance(40)
    assert capsys.readouterr().err == f"cub.zip: {expected}\n"


@pytest.mark.parametrize(("prefix", "has_bar"), [("", True), ("[cuda:1] ", False)])
def test_terminal_shows_bar_unless_log_prefix_is_set(clock, monkeypatch, prefix, has_bar):
    output = StringIO()
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=output, force_terminal=True, markup=False, highlight=False, get_time=lambda: clock.now)
    monkeypatch.setattr(progress, "console", console)
    monkeypatch.setattr(progress, "_prefix", prefix)
    with progress.track_progress("Reading", 100) as advance:
        clock.now += 10
        advance(40)
    assert ("━" in output.getvalue()) == has_bar
    assert "40/100, 4.0 images/s, 15 s left" in output.getvalue()
