"""What one daemon sends straight to another."""

from typing import Annotated, NamedTuple

import msgspec

from shoal.runtime.control.wire import Message

Size = Annotated[int, msgspec.Meta(ge=0)]


class Label(NamedTuple):
    """As in cpp/post/parcel.h."""

    key: bytes
    serial: Size
    total_bytes: Size
    rows: Size
    source: Size
    opens: bool
    spoils: bool
    for_daemon: bool
    note: bytes


class Parcel(msgspec.Struct, frozen=True, array_like=True):
    # What the receipt is to say once the parcel has been read. None asks for no receipt.
    number: int | None
    label: Label
    # The ranks of the receiving node, and the weight for each.
    recipients: dict[int, float]
    data: bytes


class Consignment(Message, frozen=True):
    generation: int
    sender: Size
    # Counts those from one node to another, so that a lost one is noticed.
    sequence: int
    parcels: list[Parcel]
    receipts: list[int]
