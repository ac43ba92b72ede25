import time

from tfrecords_tools._support import terminal
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools._support.terminal import brief, say


def test_brief_output_keeps_results_and_warnings(capsys):
    with brief():
        logger.info("Epoch 1")
        warn("no context")
        say("AUC")
    logger.info("Epoch 2")
    assert tuple(capsys.readouterr()) == ("AUC\n", "Warning: no context\nEpoch 2\n")


def test_only_the_innermost_slow_work_reports_in_a_pipe(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", 0.1)

    def wait_for(words):
        shown, deadline = "", time.monotonic() + 60
        while words not in shown and time.monotonic() < deadline:
            time.sleep(0.05)
            shown += capsys.readouterr().err
        return shown

    with terminal.progress("Exporting"):
        with terminal.progress("Scoring", 10) as advance:
            advance(4)
            shown = wait_for("Scoring: 4/10")
            assert "Scoring: 4/10" in shown and "Exporting" not in shown
        assert "so far" in wait_for("Exporting")
