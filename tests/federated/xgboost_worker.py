"""A stock XGBoost worker. For each line of settings that it reads, it does a job and reports."""

import json
import sys

import numpy as np
import xgboost
from xgboost import collective

rank = int(sys.argv[1])
random = np.random.default_rng(0)
x = random.standard_normal((900, 6))
y = x[:, 0] * x[:, 1] + x[:, 2] > 0


def check_reductions():
    ufuncs = [np.maximum, np.minimum, np.add, np.bitwise_and, np.bitwise_or, np.bitwise_xor]
    values = np.array([[1, 6, -3], [2, 5, 70], [7, 4, 100]])
    for dtype in ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"):
        for op, ufunc in list(zip(collective.Op, ufuncs, strict=True))[: 3 if "f" in dtype else 6]:
            typed = values.astype(dtype)
            expected = ufunc.reduce(typed, dtype=dtype)
            np.testing.assert_array_equal(collective.allreduce(typed[rank], op), expected)


def work():
    large = collective.allreduce(np.full(2_000_000, rank, np.float32), collective.Op.SUM)
    rows = xgboost.DMatrix(x[rank::3], label=y[rank::3], nthread=1)
    settings = {"objective": "binary:logistic", "max_depth": 3, "nthread": 1}
    model = xgboost.train(settings, rows, num_boost_round=4)
    return model, {
        "large": np.unique(large).tolist(),
        "greeting": collective.broadcast("hello" if rank == 1 else None, 1),
    }


for line in sys.stdin:
    settings = {"federated_world_size": 3, "federated_rank": rank, **json.loads(line)}
    is_aiocomm = settings.pop("is_aiocomm")
    with collective.CommunicatorContext(dmlc_communicator="federated", **settings):
        if is_aiocomm:  # XGBoost's own server fails at some of them
            check_reductions()
        model, report = work()
    predictions = model.inplace_predict(x)
    report["accuracy"] = float(np.mean((predictions > 0.5) == y))
    print("report", json.dumps(report | {"predictions": predictions.tolist()}))
