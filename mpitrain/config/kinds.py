"""The kinds of value that settings take, each with its range."""

import re
from typing import Annotated

Count = Annotated[int, "0 or more", lambda value: value >= 0]
Positive = Annotated[int, "1 or more", lambda value: value >= 1]
Amount = Annotated[float, "0 or more", lambda value: value >= 0]
PositiveAmount = Annotated[float, "above 0", lambda value: value > 0]
Share = Annotated[float, "from 0 to below 1", lambda value: 0 <= value < 1]
Duration = Annotated[str, "[D-]HH:MM:SS", lambda value: re.fullmatch(r"((\d+-)?\d+:\d\d?:\d\d?)?", value)]
