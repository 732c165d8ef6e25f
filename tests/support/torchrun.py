"""The rehearsal's trainer under a real torchrun. This file is also the script that torchrun starts."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

from megasamplers.rehearse.rank import run_rank


class Torchrun:
    """A node with one rank. `folder` is new for each launch, and shared by its nodes.

    `prefix` is a command to run torchrun under, and `interface` is where the rank listens.
    """

    def __init__(self, job, folder, checkpoint, nodes, prefix=(), interface="lo"):
        if not folder.exists():
            folder.mkdir()
            (folder / "job").write_bytes(pickle.dumps(job))
        command = [
            *(*prefix, sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}", "--max-restarts=0"),
            # They meet in a file, because torchrun's TCP store would listen on every interface.
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'rendezvous'}"),
            *("--local-addr=127.0.0.1", "--nproc-per-node=1", "-m", __name__, folder, checkpoint),
        ]
        environment = {"TMPDIR": str(folder), "GLOO_SOCKET_IFNAME": interface, "CUDA_VISIBLE_DEVICES": ""}
        # The rank inherits both pipes. It dies when the first closes, and the second closes when all are dead.
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=Path(__file__).parents[2],
            env=os.environ | environment | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
            start_new_session=True,
        )
        self.poll, self._lines = self._process.poll, []
        self._reader = threading.Thread(target=self._lines.extend, args=(self._process.stdout,), daemon=True)
        self._reader.start()

    def kill(self):
        """SIGKILL for torchrun, its rank and that one's workers. Returns when all of them are dead."""
        self._process.kill()
        self._process.stdin.close()
        self._reader.join()
        self._process.wait()
        self._process.stdout.close()

    def output(self):
        return b"".join(self._lines).decode(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


if __name__ == "__main__":
    if os.fork() == 0:  # torchrun gives a rank a session of its own, which no signal to torchrun's group reaches.
        try:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.read(sys.stdin.fileno(), 1)
        finally:
            os.killpg(0, signal.SIGKILL)
    folder, checkpoint = map(Path, sys.argv[1:])
    job = pickle.loads((folder / "job").read_bytes())
    run_rank(job, folder, checkpoint, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
