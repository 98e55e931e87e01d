import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

from tests.export.helpers import Net, assert_same, calibrated


def test_padded_layers_take_any_length(ship):
    def forward(net, x, state):
        return net.lstm(x, (state, -state)), net.gru(x), net.relu(x), net.tanh(x[:, 0])

    model = Net(
        forward,
        lstm=nn.LSTM(4, 8, num_layers=2),
        gru=nn.GRU(4, 8, bias=False, batch_first=True, bidirectional=True),
        relu=nn.RNN(4, 8, nonlinearity="relu"),
        tanh=nn.RNN(4, 8, bidirectional=True),
    )
    example = torch.randn(5, 1, 4), torch.randn(2, 1, 8)
    file = ship(calibrated(model, example), example)
    assert_same(file, model, (torch.randn(9, 3, 4), torch.randn(2, 3, 8)), tolerance=1e-4)


def test_packing_keeps_final_states_lengths_and_padding(ship):
    def forward(net, x, lengths):
        packed, state = net.lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))
        whole = pad_packed_sequence(packed, padding_value=-7, total_length=x.shape[0])
        return whole, pad_packed_sequence(packed, batch_first=True)[0], packed.data.mean(0), state

    model = Net(forward, lstm=nn.LSTM(4, 8, bidirectional=True))
    example = torch.randn(5, 2, 4), torch.tensor([3, 5])
    file = ship(calibrated(model, example), example)
    assert_same(file, model, (torch.randn(9, 4, 4), torch.tensor([2, 7, 1, 4])), tolerance=1e-4)


def test_a_packed_sequence_in_and_out(ship):
    example = pack_sequence([torch.randn(n, 4) for n in (5, 3)])
    model = calibrated(nn.GRU(4, 8), example)
    file = ship(model, example)
    assert_same(file, model, pack_sequence([torch.randn(n, 4) for n in (7, 7, 2)]), 1e-4)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_projections_are_refused(ship):
    x = torch.randn(2, 3, 4)
    with pytest.raises(ValueError, match="ONNX has no LSTM with proj_size"):
        ship(calibrated(nn.LSTM(4, 8, proj_size=3), x), x)


def test_a_loop_over_a_cell_is_unrolled(ship):
    def forward(net, x):
        state = None
        for step in x:
            state = net.cell(step, state)
        return state

    model = Net(forward, cell=nn.LSTMCell(4, 8))
    x = torch.randn(2, 3, 4)
    file = ship(calibrated(model, x), x)
    assert_same(file, model, torch.randn(2, 5, 4), tolerance=1e-4)
    assert file.session.get_inputs()[0].shape == [2, "input_0_1", 4]
