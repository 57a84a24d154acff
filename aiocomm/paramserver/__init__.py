"""A sharded parameter server that survives being killed. See docs/how-to/paramserver.md."""

from aiocomm.paramserver.client import ParameterClient
from aiocomm.paramserver.distributions import Normal, Uniform, Zeros
from aiocomm.paramserver.errors import AlreadyInitializedError, CheckpointError, UninitializedError
from aiocomm.paramserver.optimizers import SGD, Adadelta, Adagrad, Adam
from aiocomm.paramserver.server import ParameterServer

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AlreadyInitializedError",
    "CheckpointError",
    "Normal",
    "ParameterClient",
    "ParameterServer",
    "Uniform",
    "UninitializedError",
    "Zeros",
]
