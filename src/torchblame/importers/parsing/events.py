"""The parts of Kineto's JSON that we read. msgspec skips the rest without building it."""

from typing import Any

import msgspec
from msgspec import Raw, field

from torchblame.importers.parsing.numbers import natural
from torchblame.store.schema import NONE

Id = int | str | None
ABSENT = Raw(b"")


class Args(msgspec.Struct, gc=False, frozen=True):
    correlation: int = NONE
    seq: int = field(default=NONE, name="Sequence number")
    forward_thread: int = field(default=0, name="Fwd thread id")
    dims: Raw = field(default=ABSENT, name="Input Dims")
    old_dims: Raw = field(default=ABSENT, name="Input dims")  # until 2021
    types: Raw = field(default=ABSENT, name="Input type")
    values: Raw = field(default=ABSENT, name="Concrete Inputs")
    call_stack: str = field(default="", name="Call stack")
    device: Id = None
    stream: Id = None
    copied_bytes: int = field(default=NONE, name="bytes")
    device_type: int = field(default=0, name="Device Type")
    device_id: int = field(default=NONE, name="Device Id")
    address: int = field(default=NONE, name="Addr")
    bytes: int = field(default=0, name="Bytes")
    total_bytes: int = field(default=NONE, name="Total Allocated")
    reserved_bytes: int = field(default=NONE, name="Total Reserved")
    event_stream: int = field(default=NONE, name="wait_on_stream")
    event_correlation: int = field(default=NONE, name="wait_on_cuda_event_record_corr_id")
    collective: str = field(default="", name="Collective name")
    collective_number: int = field(default=NONE, name="Seq")
    group: Id = field(default=None, name="Process Group Name")
    group_id: Id = field(default=None, name="Process Group ID")
    elements: int = field(default=NONE, name="In msg nelems")
    element_type: Id = field(default=None, name="dtype")
    source_rank: int = field(default=NONE, name="Src Rank")
    target_rank: int = field(default=NONE, name="Dst Rank")
    name: Id = None
    own: Raw = field(default=ABSENT, name="torchblame")  # see `importers.own`


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: Id = None
    tid: Id = None
    # Kept as text: a float can't hold Unix time in microseconds with three decimals.
    ts: Raw = ABSENT
    dur: float = -1.0
    args: Args = Args()


class Header(msgspec.Struct, rename="camel"):
    """The keys beside `traceEvents`. Users can put anything there, so the types are open."""

    base_time_nanoseconds: Any = None
    distributed_info: Any = None
    device_properties: Any = None
    compute_properties: Any = None
    host_name: Any = field(default=None, name="host_name")

    @property
    def base_ns(self) -> int:
        return natural(self.base_time_nanoseconds) or 0

    @property
    def distributed(self) -> dict[str, Any]:
        return self.distributed_info if isinstance(self.distributed_info, dict) else {}

    @property
    def rank(self) -> int | None:
        return natural(self.distributed.get("rank"), 2**31)

    @property
    def world_size(self) -> int | None:
        return natural(self.distributed.get("world_size"), 2**31)

    @property
    def host(self) -> str:
        return self.host_name if isinstance(self.host_name, str) else ""

    def device_name(self, device: int) -> str:
        listed = self.device_properties or self.compute_properties
        for entry in listed if isinstance(listed, list) else []:
            if isinstance(entry, dict) and natural(entry.get("id")) == device:
                return str(entry.get("name") or "")
        return ""


# Not strict: tools that rewrite traces turn numbers into strings, and integers into floats.
decode_events = msgspec.json.Decoder(list[Event], strict=False).decode
decode_event = msgspec.json.Decoder(Event, strict=False).decode
decode_header = msgspec.json.Decoder(Header).decode
UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError)
