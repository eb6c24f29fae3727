import io
import sys

import pytest

from mpitrain.console import Console


def test_control_characters_stay_text(capsys):
    Console(True).say("a\x1b[2Jb\x07\r\x9b\u202e\udce9 ü\t中\n→", "second")
    assert capsys.readouterr().err == "a\\x1b[2Jb\\x07\\r\\x9b\\u202e\\udce9 ü\t中\\n→\nsecond\n"


@pytest.mark.parametrize("state", ["closed at the start", "closed later"])
def test_a_closed_log_costs_no_work_and_spoils_no_output(monkeypatch, capsys, state):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stderr", None if state == "closed at the start" else closed)
    console = Console(True)
    with console.progress("step", 2) as advance:
        advance(1, "detail")
        console.say("a message")
    assert capsys.readouterr().out == ""
