from typing import Any

from tqdm import tqdm

# Nobody wonders about a shorter wait.
_QUIET_SECONDS = 5


def progress(shapes: int, stage: str) -> Any:
    return tqdm(
        total=shapes,
        desc=f"lazuli: {stage}",
        unit=" shapes",
        delay=_QUIET_SECONDS,
        mininterval=1,
        leave=False,
    )
