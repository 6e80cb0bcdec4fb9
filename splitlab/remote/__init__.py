"""A worker is a device: Python and autograd stay in this process, and a worker holds storages and runs operators.

    this process                                        the worker
    y = x @ w       ->  mm(storage 1, storage 2) -> 3   ->  runs it, and keeps the result as storage 3
    z = y.t()           a view: nothing is sent
    z.sum().item()  ->  sum(storage 3) -> 4, read 4     ->  runs it, and answers

``x``, ``w``, ``y`` and ``z`` are instances of ``RemoteTensor``: each has a shape, strides and a ``grad_fn``, and no
memory. A call is queued and sent without waiting, and only reading a value waits. So hooks, custom Functions and
optimizers need no code here. They run where they always do, and only their operators travel.

    tensor.py     the tensor, and the handle by which its storage knows its worker
    dispatch.py   where each operator runs
    plans.py      the shapes of an operator's results, known without waiting for them
    calls.py      the queue of calls to one worker, and its errors
    executor.py   the worker's side of that queue; store.py has its storages, and runner.py runs its operators
    transfer.py   copying values to a worker and back
    crossing.py   the same as a differentiable step: values go, their gradient comes back
    current_stage.py   which stage of a model is running, and so what its worker may be sent
    moving.py     moving a weight, so that the user's own object is on the worker
    worker.py     ``spawn``, ``connect`` and ``Worker.run``

Nothing here knows about models.
"""

from . import tensor as tensor  # The other modules make RemoteTensors, and its methods call them: it has to load first.
