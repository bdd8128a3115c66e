"""`copy.deepcopy` for a module, several times as fast. The loop makes one for each client."""

import copy
from collections import OrderedDict
from functools import lru_cache
from typing import Any

from torch import nn

_ATOMS = {type(None), bool, int, float, str}
_CONTAINERS = {dict, OrderedDict, set}
_PROTOCOL = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """Modules and their dictionaries take a short cut, and all else goes the usual way."""
    if (known := memo.get(id(value))) is not None:
        return known
    kind: Any = type(value)
    result: Any
    if kind is dict or (kind is OrderedDict and not vars(value)):
        result = memo[id(value)] = kind()
        for key, part in value.items():
            held = type(part)
            if held in _CONTAINERS and not part:  # Most of a module's are, for hooks.
                part = memo.setdefault(id(part), held())
            elif held not in _ATOMS:
                part = deep_copy(part, memo)
            result[key if type(key) is str else deep_copy(key, memo)] = part
        return result
    if kind is nn.Parameter:
        result = memo[id(value)] = nn.Parameter(value.data.clone(), value.requires_grad)
        return result
    if not _is_ordinary_module(kind):
        return copy.deepcopy(value, memo)
    result, state = memo.setdefault(id(value), kind.__new__(kind)), value.__getstate__()
    memo.setdefault(id(memo), []).append(state)  # As deepcopy does, so that no id is used again.
    result.__setstate__(deep_copy(state, memo))
    return result


@lru_cache(maxsize=1024)
def _is_ordinary_module(kind: type) -> bool:
    same = (getattr(kind, name, None) is getattr(nn.Module, name, None) for name in _PROTOCOL)
    return issubclass(kind, nn.Module) and not issubclass(kind, list | dict) and all(same)
