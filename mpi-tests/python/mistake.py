"""Sends doubles, and receives them as integers."""
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
if world.rank == 0:
    world.Send(array("d", [1.0]), 1)  # in_python
if world.rank == 1:
    world.Recv(array("i", [0, 0]), 0)  # in_python
kept = array("i", [1])
request = world.Isend(kept, world.rank)
world.Recv(array("i", [0]), world.rank)
while not request.Get_status():
    pass
kept[0] = 2
request.Wait()
