"""What a sampler hands over. It is imported at start-up, so it imports next to nothing."""

from collections.abc import Iterable
from typing import NamedTuple

NO_STACK = -1

# When it was taken, how long it stands for, the thread's native id, and the stack.
Sample = tuple[int, int, int, int]
Place = tuple[str, str, int]  # file, function, line


class Taken(NamedTuple):
    samples: Iterable[Sample] = ()  # in time order
    # The stacks that are new, as parent and innermost place. Their ids count on from the last.
    stacks: Iterable[tuple[int, Place]] = ()
