"""What the classes of methods share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np

from ccl_session.collectives.communicator_core import CommunicatorCore
from ccl_session.collectives.mailbox import Mailbox

#: The values of the dispatcher's ``blocking`` argument.
WAIT, START = True, False


class _HasRows(Protocol):
    def __len__(self) -> int: ...


Scalar: TypeAlias = complex | np.generic
#: An array, but no scalar.
A = TypeVar("A", bound=_HasRows)

if TYPE_CHECKING:
    import typing_extensions

    # The default serves a rank that passes only None.
    T = typing_extensions.TypeVar("T", default=Any)
else:
    T = TypeVar("T")


class MethodsBase:
    _core: CommunicatorCore
    _mailbox: Mailbox
