"""Starts torchrun, and sees to it that nothing it started or wrote is left afterwards."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType

from megasamplers.rehearse.job import Job


class RunFailedError(RuntimeError):
    """A launch ended in an error, or hung."""


def loopback_interface() -> str:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")


class Torchrun:
    """One node of a launch. `folder` is new for each launch, and shared by its nodes.

    `prefix` is a command to run torchrun under, and `interface` is where the ranks listen.
    """

    def __init__(
        self,
        job: Job,
        folder: Path,
        checkpoint: Path,
        ranks: int,
        *,
        nodes: int = 1,
        prefix: Sequence[str] = (),
        interface: str | None = None,
    ) -> None:
        if not folder.exists():
            folder.mkdir()
            job.write(folder / "job.json")
        command = [
            *(*prefix, sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}", f"--nproc-per-node={ranks}"),
            # They meet in a file, because torchrun's TCP store would listen on every interface.
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'rendezvous'}"),
            *("--local-addr=127.0.0.1", "--max-restarts=0"),
            *("-m", "megasamplers.rehearse.rank", str(folder), str(checkpoint)),
        ]
        # The ranks inherit both pipes. They die when the first closes, and the second closes when all are dead.
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=_environment(folder, interface or loopback_interface()),
            start_new_session=True,
        )
        self._output: deque[bytes] = deque(maxlen=1000)
        self._reader = threading.Thread(target=self._output.extend, args=(self._process.stdout,), daemon=True)
        self._reader.start()

    def poll(self) -> int | None:
        """torchrun's exit status, or None while it runs."""
        return self._process.poll()

    def kill(self) -> None:
        """SIGKILL for torchrun, its ranks and their workers. Returns when all of them are dead."""
        self._process.kill()
        if self._process.stdin:
            self._process.stdin.close()
        self._reader.join()
        self._process.wait()
        if self._process.stdout:
            self._process.stdout.close()

    def output(self) -> str:
        """The last lines that it printed. Ask after `kill`."""
        return b"".join(self._output).decode(errors="replace").rstrip()

    def __enter__(self) -> Torchrun:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


def _environment(folder: Path, interface: str) -> dict[str, str]:
    # Inside a cluster job, these would hand our torchrun the options of the job's own.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PET_", "TORCHELASTIC_"))}
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return environment | {
        "TMPDIR": str(folder),  # torchrun and torch leave folders there.
        "GLOO_SOCKET_IFNAME": interface,
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }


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

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, note))
        yield Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rehearse-"))).absolute(), sleep
    sleep(0)
