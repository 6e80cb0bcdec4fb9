"""One model on several devices, or workers, with no change to the model.

    Split    x -> [stage 0: here] -> crossing -> [stage 1: a worker] -> loss
    place    x -> crossing -> [the module: a worker] -> crossing -> y
    Relay    forward here; what it saves goes to a worker, and backward and the update follow it

There is one autograd graph. A *crossing* is a node in it that works like ``h.to(device)``: it copies the activations
forward, and their gradient back. Read ``remote/crossing.py`` first. The model's own ``forward`` runs in this process,
once. While it does, one stage is *current*, and each torch call computes on that stage's device or worker, its *place*.
A tensor is *home* when it is back on the device that it had before.

    split.py, place.py, relay.py    what users call; trainer.py and driver.py have the methods that they share
    wrappers.py     notices each module's call, and makes the next stage current at a cut
    routing.py      one pass: an input that is elsewhere crosses, and a weight moves to the stage that first uses it
    inputs.py       the copies that a stage computes with; edits.py keeps them equal to their originals
    outputs.py      what the model returns stays on its worker, or comes back
    placement.py    one model: its passes, its faults, and bringing everything home
    snapshots.py    what a lost worker falls back on; state.py is what users store
"""
