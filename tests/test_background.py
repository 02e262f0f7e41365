from types import SimpleNamespace

from pyguard.background import Background
from tests.support.waiting import wait_until


def test_duty_that_raises_ends_neither_itself_nor_another(make_guard, caplog):
    events = []
    failing = SimpleNamespace(tick=lambda: 1 / 0, stop=lambda: None)
    sound = SimpleNamespace(tick=lambda: events.append("tick"), stop=lambda: events.append("stop"))
    background = Background(make_guard()._steering.board, [lambda: failing, lambda: sound])
    background.start()
    wait_until(lambda: len(events) >= 2)
    assert "stop" not in events
    background.close()
    wait_until(lambda: events[-1] == "stop")
    assert caplog.text.count("raised ZeroDivisionError") == 1
