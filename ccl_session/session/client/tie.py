"""Exists only because pickles of ``Comms`` from version 0.1.0 name this module and function."""

from ccl_session.session.client.proxy import SessionProxy

_find_tie = SessionProxy.from_stored
