"""Python's usual hangs, and a job that only looks like one until the file "go" exists."""

import os
import sys
import threading
import time

from mpi4py import MPI

world = MPI.COMM_WORLD
peer = 1 - world.rank


def receive_first() -> None:
    import numpy  # Its BLAS starts a pool of threads.

    numpy.ones((300, 300)) @ numpy.ones((300, 300))
    world.recv(source=peer, tag=7)  # at: receive_first


def échoue() -> None:
    if world.rank == 1:
        raise ValueError("bad input")
    world.allreduce(1)  # at: allreduce


def send_late() -> None:
    while not os.path.exists("go"):
        time.sleep(0.01)
    world.send(None, dest=peer)


def another_thread() -> None:
    threading.Thread(target=send_late).start()
    world.recv(source=peer)  # at: another_thread


world.Barrier()
if world.rank == 0:
    print(f"pid = {os.getpid()}\nstarted", flush=True)
globals()[sys.argv[1]]()  # at: module
