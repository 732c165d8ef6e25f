"""Runs a function on several real ranks."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist


def run_ranks(size, function, *args, process_group=True, timeout=180):
    """Calls function(rank, *args) in `size` processes joined by gloo on loopback, and returns their results.

    The ranks are forked, so they pay for no import and `function` may be a closure.
    """
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:

        def main(rank, pipe):
            try:
                torch.set_num_threads(1)
                os.environ["GLOO_SOCKET_IFNAME"] = "lo"
                if process_group:
                    dist.init_process_group(
                        "gloo", f"file://{folder}/store", timedelta(seconds=timeout), world_size=size, rank=rank
                    )
                pipe.send_bytes(pickle.dumps((True, function(rank, *args))))
            except BaseException:
                pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
            pipe.poll(timeout)  # A rank that left now could cut off a peer's last collective.

        pipes, processes, results = {}, [], {}
        try:
            for rank in range(size):
                ours, theirs = context.Pipe()
                processes.append(context.Process(target=main, args=(rank, theirs)))
                processes[-1].start()
                theirs.close()
                pipes[ours] = rank
            while len(results) < size:
                ready = multiprocessing.connection.wait([p for p in pipes if pipes[p] not in results], timeout)
                assert ready, f"only ranks {sorted(results)} of {size} finished in {timeout} s"
                for pipe in ready:
                    succeeded, result = pickle.loads(pipe.recv_bytes())
                    assert succeeded, f"rank {pipes[pipe]} failed:\n{result}"
                    results[pipes[pipe]] = result
            for pipe in pipes:
                pipe.send_bytes(b"done")
            for process in processes:
                process.join(10)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[rank] for rank in range(size)]
