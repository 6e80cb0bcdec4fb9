"""What a survey says about a cut after one module: when it falls, what crosses it, and what rules it out."""

import bisect
from collections.abc import Iterator

from ...core.internals.calls import has_backward_hooks
from .aliases import WRITTEN_ALIAS
from .survey import Call, Survey, Value


def final_call(survey: Survey, cut: str) -> Call | None:
    """The call that a cut follows. For a container that is never called, it is the last call of anything in it."""
    try:
        module = survey.sandbox.model.get_submodule(cut)
    except AttributeError:  # It has been taken out of the model.
        return None
    if calls := survey.calls.get(survey.names[id(module)]):
        return calls[-1]
    inside = [call for child in module.modules() for call in survey.calls.get(survey.names[id(child)], ())]
    return max(inside, key=lambda call: (call.end, -len(list(enclosing(call)))), default=None)


def enclosing(call: Call) -> Iterator[Call]:
    while call.parent is not None:
        call = call.parent
        yield call


def crossing(values: list[Value], time: float) -> list[Value]:
    """Those that are made by ``time`` and used after it."""
    return [value for value in values if value.born <= time and value.uses and value.uses[-1] > time]


def obstacle(survey: Survey, call: Call | None, values: list[Value]) -> str | None:
    """Why no cut can follow ``call``, which ``values`` would cross; None if one can."""
    if call is None:
        return "it isn't called in this pass, for this input and mode or by chance (calling its forward doesn't count)"
    if (count := len(survey.calls[call.name])) > 1:
        return f"{call.name!r} is called {count} times in one forward pass, so that is more than one place"
    if call.wrapper:
        return f"it runs inside {call.wrapper}"
    if survey.changes_input:
        return "the model changes an object that it is given, such as a cache, and a later stage has only a copy"
    for outer in enclosing(call):
        if has_backward_hooks(survey.modules[outer.name]):
            return f"{outer.name or 'the model'!r} has a backward hook, which needs both its input and its output"
    written = {value.memory for value in values if value.written > call.end}
    if written & survey.own_memory or sum(value.memory in written for value in values) > len(written):
        return WRITTEN_ALIAS
    for value in values:
        if value.hooked > call.end and any(value.written < use <= call.end for use in value.uses):
            return (
                "after the cut the model hooks or takes the gradient of a tensor that is also used before it, and "
                "would see only a part of that gradient"
            )
    return None


def possible(survey: Survey) -> dict[str, tuple[Call, list[Value]]]:
    """Every name that a cut can follow, in the order in which they end."""
    names = [name for name, _ in survey.sandbox.model.named_modules(remove_duplicate=False) if name]
    calls = [(name, call) for name in names if (call := final_call(survey, name)) and call.end < survey.end]
    found, born = {}, 0
    values: list[Value] = []
    for name, call in sorted(calls, key=lambda item: (item[1].end, -item[0].count("."))):
        # What crosses a cut either crossed the one before it, or was born since.
        earlier, born = born, bisect.bisect_right(survey.values, call.end, key=lambda value: value.born)
        values = crossing(values + survey.values[earlier:born], call.end)
        if obstacle(survey, call, values) is None:
            found[name] = call, values
    return found
