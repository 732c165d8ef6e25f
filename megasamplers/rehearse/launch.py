"""Starts ranks, and sees to it that nothing they started or wrote is left afterwards."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType

import torch

_ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class RunFailedError(RuntimeError):
    """A launch ended in an error, or hung."""


class Launch:
    """Calls `main(rank)` in a process for each rank. Use it inside a `workspace`, with a `folder` of its own.

    The ranks are forked, because importing torch takes longer than a rehearsal's training. They and their workers are
    one process group, which Ctrl-C doesn't reach and one SIGKILL ends.
    """

    def __init__(self, main: Callable[[int], None], ranks: int, folder: Path) -> None:
        _import_what_training_needs()
        folder.mkdir(exist_ok=True)
        self._output = folder / "output"
        self._output.touch()
        self._processes: list[BaseProcess] = []  # The group's leader, and then the ranks.
        self._group = 0
        self._lifeline, self._our_end = os.pipe()
        try:
            self._group = self._fork(self._watch)
            for rank in range(ranks):
                self._fork(main, rank)
        except BaseException:
            self.kill()
            raise

    def _fork(self, function: Callable[..., None], *arguments: int) -> int:
        def child() -> None:
            gc.freeze()  # Or its first collection would copy all of the parent's objects.
            os.setpgid(0, self._group)
            os.close(self._our_end)
            for number in _ENDING_SIGNALS:
                if callable(signal.getsignal(number)):
                    signal.signal(number, signal.SIG_DFL)
            sys.stdout = sys.stderr = self._output.open("a", buffering=1, errors="backslashreplace")
            for stream in (1, 2):
                os.dup2(sys.stdout.fileno(), stream)
            torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
            function(*arguments)

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        self._processes.append(process)
        pid = process.pid or 0
        with contextlib.suppress(ProcessLookupError):  # On macOS, if it has ended already.
            os.setpgid(pid, self._group)  # Here too, because the kill may come before it has run at all.
        return pid

    def _watch(self) -> None:
        """The pipe closes however our process ends. Without this, ranks that it left would train for ever."""
        os.read(self._lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    def finished(self) -> bool:
        """Whether every rank has ended well."""
        return all(process.exitcode == 0 for process in self._processes[1:])

    def failure(self) -> str:
        """How the ranks that have failed ended, or nothing."""
        return ", ".join(
            f"rank {rank} ended with " + (f"status {code}" if code > 0 else _signal_name(-code))
            for rank, process in enumerate(self._processes[1:])
            if (code := process.exitcode)
        )

    def kill(self) -> None:
        """SIGKILL for the ranks and their workers. Returns when all of them are dead."""
        if self._our_end < 0:
            return
        if self._group:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # Something else has ended them all.
                os.killpg(self._group, signal.SIGKILL)
        for process in self._processes:
            multiprocessing.connection.wait([process.sentinel])  # A rank's workers hold this pipe open too.
            process.join()
        os.close(self._lifeline)
        os.close(self._our_end)
        self._our_end = -1

    def output(self) -> str:
        """The last lines that the ranks printed."""
        return "\n".join(self._output.read_text(errors="replace").splitlines()[-1000:]).rstrip()

    def __enter__(self) -> Launch:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _import_what_training_needs() -> None:
    """An optimizer's first step imports as much again as torch itself."""
    torch.optim.AdamW([torch.zeros(1)]).step()


@contextlib.contextmanager
def _environment(folder: Path) -> Iterator[None]:
    """It is set here and not in the ranks, because they inherit what torch has made of it."""
    before, temporary = dict(os.environ), tempfile.tempdir
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="")  # CUDA doesn't survive a fork.
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)  # torch leaves folders there.
    try:
        yield
    finally:
        tempfile.tempdir = temporary
        os.environ.clear()
        os.environ.update(before)


@contextlib.contextmanager
def workspace() -> Iterator[tuple[Path, Callable[[float], None]]]:
    """A temporary folder, and a `sleep` that is the only place where Ctrl-C, SIGTERM and SIGHUP take effect.

    An exception that could come at any line might come between starting a process and noting it, or in the clean-up.
    """
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        received.append(number)

    def sleep(seconds: float) -> None:
        time.sleep(seconds)
        if received:
            raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])

    with contextlib.ExitStack() as stack:
        for number in _ENDING_SIGNALS:
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # As it is under nohup.
                stack.callback(signal.signal, number, signal.signal(number, note))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rehearse-"))).absolute()
        stack.enter_context(_environment(folder))
        yield folder, sleep
    sleep(0)
