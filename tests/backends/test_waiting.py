"""A wait ends promptly, and spends little time on a core."""

import pytest

from texelrt.backends.vulkan import waiting


class Device:
    """It keeps its own time. Waking from `block` takes half a millisecond."""

    def __init__(self, monkeypatch, kind="discrete"):
        self.now, self.waiter = 0.0, waiting.Waiter(kind)
        monkeypatch.setattr(waiting, "perf_counter", lambda: self.now)
        monkeypatch.setattr(waiting, "sleep", self.sleep)

    def sleep(self, seconds):
        self.now += seconds

    def is_done(self):
        self.now, self.polled = self.now + 1e-5, self.polled + 1e-5
        return self.now >= self.end

    def block(self):
        self.now = self.now if self.now >= self.end else self.end + 5e-4

    def run(self, ms):
        """How late the wait ends, and how long it polls, in ms."""
        self.end, self.polled = self.now + ms / 1e3, 0
        self.waiter.wait(self.is_done, self.block)
        return 1e3 * (self.now - self.end), 1e3 * self.polled


@pytest.mark.parametrize("ms", [0.2, 4, 6, 20, 90])
def test_a_run_like_the_last_one_ends_on_time(monkeypatch, ms):
    device = Device(monkeypatch)
    device.run(ms)
    for change in (0, 0.6, -0.1):
        late, polled = device.run(ms + change)
        assert 0 <= late < 0.02 and polled < 10


def test_other_runs_end_no_later_than_a_sleep_would(monkeypatch):
    device = Device(monkeypatch)
    for ms in (50, 0.2, 30, 8, 2000, 2000, 3):
        late, polled = device.run(ms)
        assert 0 <= late < (0.02 if ms < 5 else 0.52) and polled < 10


def test_a_software_driver_keeps_the_core(monkeypatch):
    assert Device(monkeypatch, "software").run(3)[1] == 0
