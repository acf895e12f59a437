"""Guessing from a function's bytecode that it has finished with a local."""

import dis
from functools import lru_cache
from types import CodeType

_LOAD, _STORE, _OTHER_STORE, _DISTURB = range(4)


@lru_cache(maxsize=4096)
def loads_of_spent_local(code: CodeType, made_at: int, now: int) -> int | None:
    """How often the local that is assigned next after `made_at` has been loaded by `now`.

    None unless it is a lone local, and the rest of the function does not load it, loop or write.
    """
    events = [event for event in _events(code) if event[0] > made_at]
    actions = [action for _, action, _ in events]
    first = next((i for i, x in enumerate(actions) if x in (_STORE, _OTHER_STORE)), None)
    if first is None or actions[first] != _STORE or events[first][0] > now:
        return None
    if actions[first + 1 : first + 2] in ([_STORE], [_OTHER_STORE]):  # as in `a, b = …`
        return None
    local, loads = events[first][2], 0
    rest = [x for x in events[first + 1 :] if x[2] == local or (x[1] == _DISTURB and x[0] > now)]
    for offset, action, _ in rest:
        if offset > now or action != _LOAD:
            return None
        loads += 1
    return loads


@lru_cache(maxsize=256)
def _events(code: CodeType) -> list[tuple[int, int | None, str | None]]:
    """Each with its offset, and the local's name. One instruction may name two locals."""
    events: list[tuple[int, int | None, str | None]] = []
    for x in dis.get_instructions(code):
        if "_FAST" in x.opname:
            verbs = [word for word in x.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
            names = x.argval if type(x.argval) is tuple else [x.argval]
            for verb, name in zip(verbs, names, strict=False):
                events.append((x.offset, _STORE if verb == "STORE" else _LOAD, name))
            continue
        is_in_place = x.opname == "BINARY_OP" and x.argrepr.endswith("=")
        if x.opname.startswith("STORE_"):
            events.append((x.offset, _OTHER_STORE, None))
        is_write = is_in_place or x.opname in ("STORE_SUBSCR", "STORE_SLICE")
        events.append((x.offset, _DISTURB if is_write or "BACKWARD" in x.opname else None, None))
    return events
