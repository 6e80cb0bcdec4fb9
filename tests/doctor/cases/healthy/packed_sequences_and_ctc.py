import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

torch.manual_seed(0)
rnn, out = nn.LSTM(3, 4, bidirectional=True), nn.Linear(8, 5)
opt = torch.optim.Adam([*rnn.parameters(), *out.parameters()])
swa = torch.optim.swa_utils.AveragedModel(out)
for _ in range(4):
    lengths = torch.tensor([6, 2])
    y, _ = pad_packed_sequence(rnn(pack_padded_sequence(torch.randn(6, 2, 3), lengths))[0])
    opt.zero_grad()
    F.ctc_loss(
        out(y).log_softmax(2), torch.randint(1, 5, (2, 3)), lengths, torch.tensor([3, 3]), zero_infinity=True
    ).backward()
    opt.step()
    swa.update_parameters(out)
