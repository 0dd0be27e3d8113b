"""Calls to one agent over one socket, which can be closed for a dump and opened again.

The guest may have stopped or replaced its agent. So nothing is accepted but one bounded answer to
each open call, and a call that does not wait on the guest's own programs has a deadline.
"""

import asyncio
import json
import math
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from keiki.core.agent import channel
from keiki.core.agent.errors import AgentError, AgentTimeoutError, GuestLimitError
from keiki.core.agent.replies import FAILURE_REPLY, refusal
from keiki.errors import InvalidError, KeikiError
from keiki.guest import protocol
from keiki.guest.protocol import FrameParser, Outbox, ProtocolError

Result = TypeVar("Result")

SMALL_HEAD = 64 << 10
_MAX_OPEN_CALLS = 16384
_MAX_ABANDONED_BYTES = 64 << 20
_MAX_FRAMING_BYTES = 8 << 20
"""What may be queued besides the open calls themselves: their headers, and CLOSE frames."""
_CHECKS_PER_DEADLINE = 4
_READS_PER_FRAME = 3
"""A large frame's header, head and body are read one by one, in one turn of the loop."""
_RETRY_CONNECT = 0.02

_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _encode(value: object) -> bytes:
    try:
        head = _encoder.encode(value).encode()
    except ValueError as error:
        raise InvalidError(f"The request holds an invalid character or number: {error}") from None
    if len(head) > protocol.MAX_HEAD:
        raise InvalidError(f"The request is larger than {protocol.MAX_HEAD >> 20} MiB")
    return head


class Call:
    def __init__(self, connection: "Connection", number: int, size: int, head_limit: int) -> None:
        self._connection = connection
        self.number = number
        self.size = size
        self.head_limit = head_limit
        self.checks_left = math.inf
        self.abandoned = False
        self.body = b""
        self._outcome: bytes | KeikiError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self.on_settled: Callable[[], None] | None = None

    @property
    def reply_size(self) -> int:
        return len(self._outcome) if isinstance(self._outcome, bytes) else 0

    def settle(self, outcome: bytes | KeikiError, body: bytes = b"") -> None:
        if self._outcome is None:
            self._outcome, self.body = outcome, body
            if self._waiter and not self._waiter.done():
                self._waiter.set_result(None)
            if self.on_settled:
                self.on_settled()

    async def result(self, shape: TypeAdapter[Result]) -> Result:
        """Cancelling this leaves the call open."""
        if self._outcome is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self.parse(shape)

    def parse(self, shape: TypeAdapter[Result]) -> Result:
        assert self._outcome is not None
        if isinstance(self._outcome, KeikiError):
            # One error may end many calls, and would collect all their tracebacks.
            raise self._outcome.with_traceback(None)
        try:
            return shape.validate_json(self._outcome, strict=True)
        except ValidationError:
            raise self._connection.reject("an answer has the wrong shape") from None


class Connection:
    def __init__(self, connect: Callable[[], socket.socket], patience: float) -> None:
        self._connect = connect
        self.patience = patience
        self._loop = asyncio.get_running_loop()
        self._socket: socket.socket | None = None
        self._parser = FrameParser(self._head_limit)
        self._outbox = Outbox()
        self._writing = False
        self._held: Outbox | None = None
        """From DETACH until the next connection, frames wait here."""
        self._holders = 0
        self.is_suspended = False
        self._disconnected = asyncio.Event()
        self._released = asyncio.Event()
        self._closed_while_detached = False
        self.before_detach: set[Callable[[], None]] = set()
        """Calls that these make still reach the agent that is about to be dumped."""
        self._calls: dict[int, Call] = {}
        self._last_number = 0
        self._open_bytes = 0
        self._abandoned_bytes = 0
        self._watchdog: asyncio.TimerHandle | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._interruptible: set[asyncio.Timeout] = set()
        self._error: KeikiError | None = None

    @property
    def open_calls(self) -> int:
        """With the streams of commands, which have no call open between two replies."""
        return len(self._calls) + len(self.before_detach)

    def send(
        self,
        operation: str,
        arguments: Mapping[str, Any],
        body: bytes = b"",
        *,
        extra_time: float = 0,
        head_limit: int = SMALL_HEAD,
    ) -> Call:
        """Open a call. `extra_time` is how long it may rightly take, and may be infinite."""
        self._raise_if_closed()
        if self._abandoned_bytes > _MAX_ABANDONED_BYTES:
            raise AgentTimeoutError("The sandbox's agent is not answering")
        if len(self._calls) >= _MAX_OPEN_CALLS:
            raise GuestLimitError(f"A sandbox has at most {_MAX_OPEN_CALLS} open calls")
        head = _encode([operation, arguments])
        self._last_number = number = self._last_number + 1
        self._calls[number] = call = Call(self, number, len(head) + len(body), head_limit)
        self._open_bytes += call.size
        if extra_time < math.inf:
            call.checks_left = (1 + max(extra_time, 0) / self.patience) * _CHECKS_PER_DEADLINE
            self._arm_watchdog()
        (self._held or self._outbox).put(protocol.CALL, number, head, body)
        self._push()
        return call

    async def finish(self, call: Call, shape: TypeAdapter[Result]) -> Result:
        """The call's result. Cancelling this cancels the call, and closes what it opened."""
        try:
            return await call.result(shape)
        except asyncio.CancelledError:
            self.release(call)
            raise

    def release(self, call: Call, **arguments: object) -> None:
        """Cancel a call if it is open, and close its handle if it has one."""
        if self._error is not None or call.abandoned:
            return
        call.abandoned = True
        if call.number in self._calls:
            self._abandoned_bytes += call.size
            call.checks_left = math.inf
            call.settle(AgentError("The stream is closed"))
        # Nobody waits for this frame, so the caller's own reply may go first.
        (self._held or self._outbox).put(protocol.CLOSE, call.number, _encode(arguments))
        self._loop.call_soon(self._push)

    def cancel(self, call: Call) -> None:
        if call.number in self._calls:
            self.release(call)

    @asynccontextmanager
    async def detached(self) -> AsyncIterator[None]:
        self._raise_if_closed()
        self._holders += 1
        self._released.clear()
        try:
            if self._held is None:
                for callback in list(self.before_detach):
                    callback()
                self._held = Outbox()
                if self._socket is not None:
                    self._outbox.put(protocol.DETACH, 0)
                    self._held.put(protocol.RESUME, 0)
                    self._flush()
                else:  # Not connected yet, so whatever is queued comes first afterwards.
                    self._held, self._outbox = self._outbox, self._held
            try:
                async with asyncio.timeout(self.patience / 2):
                    while self._socket is not None:
                        await self._disconnected.wait()
            except TimeoutError:
                raise self._timeout(self.patience / 2) from None
            self._raise_if_closed()
            yield
        finally:
            self._end_hold()

    def suspend(self) -> None:
        """Call within `detached`, to stay so until `resume`."""
        self._holders += 1
        self.is_suspended = True

    def resume(self, connect: Callable[[], socket.socket]) -> None:
        self._connect, self.is_suspended = connect, False
        self._end_hold()

    def _end_hold(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._released.set()
        self._open()

    async def past_any_dump(self) -> None:
        """Wait out a detach. Raises if the machine ended there, as it does in a pause."""
        if self._holders:
            await self._released.wait()
        if self._closed_while_detached:
            self._raise_if_closed()

    @asynccontextmanager
    async def until_closed(self) -> AsyncIterator[None]:
        """Interrupt the block if the connection is closed while it waits on something else."""
        self._raise_if_closed()
        scope = asyncio.timeout(None)
        try:
            async with scope:
                self._interruptible.add(scope)
                yield
        except TimeoutError:
            if scope.expired():
                self._raise_if_closed()
            raise
        finally:
            self._interruptible.discard(scope)

    def close(self, error: KeikiError) -> None:
        if self._error is not None:
            return
        self._error = error
        self._closed_while_detached = self._holders > 0
        self._released.set()
        self.before_detach.clear()
        self._disconnect()
        self._held = None
        for timer in (self._watchdog, self._retry):
            if timer:
                timer.cancel()
        for scope in self._interruptible:
            scope.reschedule(0)
        calls, self._calls = self._calls, {}
        for call in calls.values():
            call.settle(error)

    def reject(self, reason: str) -> KeikiError:
        """Stop listening to an agent that broke the protocol."""
        error = AgentError(f"The sandbox's agent broke the protocol: {reason}")
        self.close(error)
        return error

    def _raise_if_closed(self) -> None:
        if self._error is not None:
            raise self._error.with_traceback(None)

    def _timeout(self, seconds: float) -> AgentTimeoutError:
        return AgentTimeoutError(f"The sandbox's agent did not answer within {seconds:g} s")

    def _push(self) -> None:
        if self._socket is None:
            self._open()
        elif not self._writing:
            self._flush()

    def _open(self) -> None:
        if self._socket is not None or self._holders or self._error is not None:
            return
        if self._held is not None:
            self._outbox, self._held = self._held, None
        if self._retry:
            self._retry.cancel()
        try:
            self._socket = self._connect()
        except BlockingIOError:  # The guest has filled the listener's backlog.
            self._retry = self._loop.call_later(_RETRY_CONNECT, self._open)
            return
        except OSError as error:
            self.close(AgentError(f"Cannot reach the sandbox's agent: {error}"))
            return
        channel.prepare(self._socket)
        self._disconnected.clear()
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._flush()

    def _disconnect(self) -> None:
        if self._socket is not None:
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            channel.close(self._socket)
        self._socket = None
        self._writing = False
        self._parser = FrameParser(self._head_limit)
        self._outbox = Outbox()
        self._disconnected.set()

    def _flush(self) -> None:
        assert self._socket is not None
        try:
            writing = not self._outbox.flush(self._socket)
        except OSError:
            self._lost()
            return
        if writing and not self._writing:
            self._loop.add_writer(self._socket.fileno(), self._flush)
        elif self._writing and not writing:
            self._loop.remove_writer(self._socket.fileno())
        self._writing = writing

    def _receive(self) -> None:
        try:
            for _ in range(_READS_PER_FRAME):
                assert self._socket is not None
                data = channel.receive(self._socket, self._parser.read_size)
                delivered = False
                for frame in self._parser.feed(data):
                    self._deliver(*frame)
                    delivered = True
                if delivered or not data:
                    break
        except BlockingIOError:
            pass
        except OSError:
            self._lost()
        except ProtocolError as error:
            self.reject(str(error))
        else:
            if not data:
                self._agent_hung_up()

    def _agent_hung_up(self) -> None:
        if self._held is None:
            self._lost()
        else:
            # The agent has read all that was sent and sent all that it had, so nothing is lost.
            self._disconnect()
            self._open()

    def _lost(self) -> None:
        self.close(AgentError("The sandbox's agent closed its connection"))

    def _head_limit(self, number: int) -> int:
        if number not in self._calls:
            raise ProtocolError("an answer belongs to no call")
        return self._calls[number].head_limit

    def _deliver(self, kind: int, number: int, head: bytes, body: bytes) -> None:
        outcome: bytes | KeikiError = head
        if kind == protocol.FAILURE:
            try:
                outcome = refusal(*FAILURE_REPLY.validate_json(head, strict=True))
            except ValidationError:
                raise ProtocolError("a failure has the wrong shape") from None
        elif kind != protocol.REPLY:
            raise ProtocolError(f"a frame has the unknown kind {kind}")
        call = self._calls.pop(number)
        self._open_bytes -= call.size
        if call.abandoned:
            self._abandoned_bytes -= call.size
        call.settle(outcome, body)
        # Answers make room for more calls, so guessing them would queue a whole upload here.
        queued = self._outbox.size + (self._held.size if self._held else 0)
        if queued > self._open_bytes + _MAX_FRAMING_BYTES:
            raise ProtocolError("it answers calls that it has not read")

    def _arm_watchdog(self) -> None:
        if self._watchdog is None:
            interval = self.patience / _CHECKS_PER_DEADLINE
            self._watchdog = self._loop.call_later(interval, self._check_deadlines)

    def _check_deadlines(self) -> None:
        """One timer serves all calls. Time spent detached is not held against the agent."""
        self._watchdog = None
        for call in list(self._calls.values()):
            if call.checks_left == math.inf or self._error is not None:
                continue
            if not self._holders:
                call.checks_left -= 1
            if call.checks_left < 0:
                call.settle(self._timeout(self.patience))
                self.release(call)
            else:
                self._arm_watchdog()
