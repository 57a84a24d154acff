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


def work():
    sums = {}
    for dtype in ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"):
        for op in list(collective.Op)[: 3 if dtype[0] == "f" else 6]:
            values = np.array([rank + 1, 6 - rank], dtype)
            sums[f"{dtype} {op.name}"] = collective.allreduce(values, op).tolist()
    large = collective.allreduce(np.full(2_000_000, rank, np.float32), collective.Op.SUM)
    rows = xgboost.DMatrix(x[rank::3], label=y[rank::3], nthread=1)
    settings = {"objective": "binary:logistic", "max_depth": 3, "nthread": 1}
    model = xgboost.train(settings, rows, num_boost_round=4)
    return model, {
        "sums": sums,
        "large": np.unique(large).tolist(),
        "greeting": collective.broadcast("hello" if rank == 1 else None, 1),
    }


for line in sys.stdin:
    place = {"federated_world_size": 3, "federated_rank": rank}
    with collective.CommunicatorContext(dmlc_communicator="federated", **place, **json.loads(line)):
        model, report = work()
    predictions = model.inplace_predict(x)
    report["accuracy"] = float(np.mean((predictions > 0.5) == y))
    print("report", json.dumps(report | {"predictions": predictions.tolist()}))
