import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

SETUP = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def loss_of(x):
    return model(x).data.requires_grad_().sum()
"""
LOOP = """
for step in range(3):
    optimizer.zero_grad()
    loss_of(torch.ones(2)).backward()
    optimizer.step()
"""


@pytest.fixture
def cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))

    def run(source):
        return shell.run_cell(source.strip("\n"), store_history=True)

    run("%load_ext splitlab").raise_error()
    yield run
    InteractiveShell.clear_instance()


def test_it_points_into_an_earlier_cell_and_keeps_the_variables(cell, capsys):
    cell(SETUP)
    assert cell(f"%%diagnose found{LOOP}step + 40").result == 42
    (finding,) = cell("found").result.findings
    assert (finding.file, finding.line, finding.parameters) == ("Cell In[2]", 5, ("model.weight", "model.bias"))
    assert "Cell In[2], line 5: cut-graph" in capsys.readouterr().out


def test_lines_count_from_the_magic_and_an_error_carries_the_note(cell):
    result = cell("%%diagnose\nimport torch\ny = torch.ones(2, requires_grad=True).exp()\ny += 1\ny.sum().backward()")
    assert "Cell In[2], line 4: overwritten\n    y += 1" in result.error_in_exec.__notes__[0]


def test_a_bad_argument_is_refused_before_the_cell_runs(cell, capsys):
    assert not cell("%%diagnose --json\nran = True").success
    assert "one variable name" in capsys.readouterr().err
    assert cell("'ran' in globals()").result is False
