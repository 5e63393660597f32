"""``check=True``: ranks compare each call's tag before it runs, which NCCL itself does not do."""

from __future__ import annotations

from typing import Any

import numpy as np

from ccl_session.backends.protocol import Array, Fabric, Group, Message
from ccl_session.backends.work import Schedule
from ccl_session.collectives.dispatch import Plan
from ccl_session.collectives.flight_recorder import view_of
from ccl_session.collectives.recorder import Call
from ccl_session.errors import CollectiveMismatchError

_TAG_BYTES = 8


def with_tag_check(plan: Plan, group: Group, fabric: Fabric) -> Schedule:
    """Return the plan's schedule, preceded by a round in which the ranks compare their tags."""
    schedule, channel = plan.schedule, plan.signature.end[0]
    if channel.tag is not None:
        return schedule  # The transport matches these by their tags.
    if channel.pair is None:
        swap_tags, expected = group.allgather([_TAG_BYTES] * group.size), group.size
    else:
        ends = [s.end for s in (plan.signature, plan.send_signature) if s is not None]
        sends: list[Message] = []
        receives: list[Message] = []
        for each, receiving in ends:
            assert each.pair is not None
            peer = group.ranks.index(each.pair[0 if receiving else 1])
            (receives if receiving else sends).append(Message(peer, 0, _TAG_BYTES))
        swap_tags, expected = group.exchange(sends, receives), len(receives)

    def rounds(call: Call, src: Array, dst: Array) -> Any:
        tags = fabric.xp.empty(expected, np.uint64)
        swap_tags.run(call, fabric.xp.asarray(np.array([call.send_tag], np.uint64)), tags)
        if expected:
            # A copy that had to wait would block other threads' GPU calls.
            fabric.wait_for_stream()
            found = tags.get()
            if (found != np.uint64(call.tag)).any():
                text = view_of(call).text
                raise CollectiveMismatchError(f"ranks disagree on {text} on {channel.comm}")
        return schedule.run(call, src, dst)

    return group.composite(rounds)
