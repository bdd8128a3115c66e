"""The kinds of value that keys take. A description completes the sentence "It takes ..."."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Text = Annotated[str, Meta(description="text in quotes")]
Column = Annotated[str, Meta(min_length=1, description="a column name")]
File = Annotated[str, Meta(pattern=r"^[^\x00]+$", description="a path, relative to the spec")]
Function = Annotated[
    str, Meta(pattern=r"^[^\x00]+\.py:\w+$", description='a function, as "file.py:name"')
]
# In a stored spec, this stands for the file of a hook that was given from Python.
LIVE = "<live>"
CODE = rf"([^\x00]+\.py:|{LIVE}:)\w+"
Hook = Annotated[str, Meta(pattern=f"^{CODE}$", description='a function, as "file.py:name"')]
Count = Annotated[int, Meta(ge=1, le=2**40, description="a whole number of at least 1")]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1, description="a whole number from 0 to 2^63 - 1")]
Positive = Annotated[float, Meta(gt=0, description="a number above 0")]
Clip = Annotated[float, Meta(ge=1e-12, le=1e12, description="a positive number, 1e-12 to 1e12")]
Share = Annotated[float, Meta(ge=0, lt=1, description="a number of at least 0 and below 1")]
Flag = Annotated[bool, Meta(description="true or false")]
Range = Annotated[tuple[float, float], Meta(description="[lowest, highest]")]
Label = str | bool | int | float
Labels = Annotated[tuple[Label, ...], Meta(description="a list of values")]
Columns = Annotated[tuple[str, ...], Meta(description="a list of column names")]
Task = Literal["classification", "regression", "statistics"]


def is_live(reference: str) -> bool:
    return reference.rpartition(":")[0] == LIVE


def name_or_hook(*names: str) -> Meta:
    listed = ", ".join(f'"{name}"' for name in names)
    return Meta(pattern=f"^({'|'.join(names)}|{CODE})$", description=f'{listed} or "file.py:name"')


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass
