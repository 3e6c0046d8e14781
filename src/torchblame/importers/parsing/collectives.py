"""What an event says of the collective that it stands for."""

from torchblame.importers.parsing.events import Args
from torchblame.importers.parsing.numbers import natural
from torchblame.importers.parsing.vocabulary import Vocabulary
from torchblame.store.dtypes import ELEMENT_BYTES, dtype_of
from torchblame.store.schema import NONE

# torch records these like collectives, but nothing passes between the ranks.
NOT_COLLECTIVES = ("wait", "init")


def collective_row(args: Args, words: Vocabulary) -> tuple[int, ...]:
    """`name`, `group`, `sequence`, `peer` and `bytes`."""
    group = args.group_id if args.group is None else args.group
    size = ELEMENT_BYTES.get(dtype_of(args.element_type))
    return (
        words.names[args.collective],
        NONE if group is None else words.names[group_name(group)],
        args.collective_number,
        max(args.source_rank, args.target_rank),
        args.elements * size if size and args.elements >= 0 else NONE,
    )


def group_name(spelled: object) -> str:
    number = natural(spelled) if isinstance(spelled, float) else None
    return str(spelled if number is None else number)
