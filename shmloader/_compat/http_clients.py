"""Keeps a forked worker off the HTTP connections that it has inherited.

Workers that share a connection get each other's replies. These clients reconnect by themselves, so
an inherited connection is made to look closed. The trainer's end of it is not disturbed.
"""

import functools
import sys
from typing import Any

# On a connection, the mark of the worker that opened it.
_OPENED_BY = "_shmloader_opened_by"
_HTTPCORE_CLASSES = [
    (f"{package}._sync.{module}", name)
    for package in ("httpcore", "httpcore2")
    for module, name in (("http11", "HTTP11Connection"), ("http2", "HTTP2Connection"))
]


def drop_inherited_connections() -> None:
    mark = object()
    # requests, urllib3, botocore and xmlrpc are built on this module.
    if client := sys.modules.get("http.client"):
        _hide_unmarked_sockets(client.HTTPConnection, mark)
    # httpx is built on these.
    for module, name in _HTTPCORE_CLASSES:
        if (cls := getattr(sys.modules.get(module), name, None)) and hasattr(cls, "has_expired"):
            _expire_unless_marked(cls, mark)


def _hide_unmarked_sockets(cls: Any, mark: object) -> None:
    putrequest = cls.putrequest

    @functools.wraps(putrequest)
    def begin_request(connection: Any, *args: Any, **kwargs: Any) -> Any:
        _ = connection.sock  # While the connection is still idle.
        return putrequest(connection, *args, **kwargs)

    cls.sock, cls.putrequest = _OwnSocket(mark), begin_request


class _OwnSocket:
    """The attribute `sock`, which reads as None if its socket is an inherited one."""

    def __init__(self, mark: object) -> None:
        self._mark = mark
        self._dropped: list[object] = []  # Kept, or each would warn that it was not closed.

    def __get__(self, connection: Any, owner: type | None = None) -> Any:
        if connection is None:
            return self
        state = vars(connection)
        # The reply to a request that is under way comes only on the old socket.
        is_idle = state.get("_HTTPConnection__state") == "Idle"
        if state.get(_OPENED_BY) is not self._mark and is_idle:
            self._dropped.append(state.get("sock"))
            self.__set__(connection, None)
        return state.get("sock")

    def __set__(self, connection: Any, sock: Any) -> None:
        vars(connection).update({"sock": sock, _OPENED_BY: self._mark})


def _expire_unless_marked(cls: Any, mark: object) -> None:
    init, has_expired = cls.__init__, cls.has_expired

    @functools.wraps(init)
    def init_marked(connection: Any, *args: Any, **kwargs: Any) -> None:
        init(connection, *args, **kwargs)
        setattr(connection, _OPENED_BY, mark)

    def has_expired_or_is_inherited(connection: Any) -> bool:
        is_inherited = getattr(connection, _OPENED_BY, None) is not mark
        return bool((is_inherited and connection.is_idle()) or has_expired(connection))

    cls.__init__, cls.has_expired = init_marked, has_expired_or_is_inherited
