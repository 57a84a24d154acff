import ml_dtypes
import numpy as np
import pytest

from tests.native.helpers import assert_same

torch = pytest.importorskip("torch")


async def test_a_state_dict_arrives_as_arrays(pair):
    model = torch.nn.Sequential(torch.nn.Linear(300, 100), torch.nn.BatchNorm1d(100))
    state = model.state_dict()
    await pair.client.send(state)
    assert_same(await pair.server.recv(), {name: value.numpy() for name, value in state.items()})


async def test_tensors_as_users_hold_them_give_their_values(pair):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    tensor = torch.tensor(values, requires_grad=True)
    for sent, expected in [
        (tensor, values),
        (torch.nn.Parameter(tensor * 2).T, values.T * 2),
        (tensor[1, 2], values[1, 2, ...]),
        (tensor[:0], values[:0]),
        (tensor[0].expand(2, 3), values[[0, 0]]),
        (tensor > 2, values > 2),
        (tensor.half(), values.astype(np.float16)),
        (tensor.bfloat16().T, values.astype(ml_dtypes.bfloat16).T),
        (tensor.bfloat16()[1, 2], values.astype(ml_dtypes.bfloat16)[1, 2, ...]),
        (tensor.to(torch.float8_e4m3fn), values.astype(ml_dtypes.float8_e4m3fn)),
        (torch.tensor([1 + 2j]).conj(), np.array([1 - 2j], np.complex64)),
        (torch.tensor([1 + 2j]).conj().imag, np.array([-2], np.float32)),
    ]:
        await pair.client.send(sent)
        assert_same(await pair.server.recv(), expected)


async def test_recv_into_fills_a_tensor_in_place(pair):
    for dtype in torch.float32, torch.bfloat16:
        sent = torch.arange(6, dtype=dtype).reshape(2, 3)
        for buffer in torch.zeros(3, 2, dtype=dtype).T, torch.nn.Parameter(torch.zeros_like(sent)):
            await pair.client.send(sent)
            await pair.server.recv_into(buffer)
            assert torch.equal(buffer, sent)


async def test_tensors_with_no_plain_memory_are_refused_at_the_call(pair):
    for tensor in torch.eye(2).to_sparse(), torch.zeros(2, device="meta"):
        with pytest.raises(TypeError):
            pair.client.send(tensor)
    with pytest.raises(ValueError, match="read-only"):
        pair.server.recv_into(torch.tensor([1j]).conj())
