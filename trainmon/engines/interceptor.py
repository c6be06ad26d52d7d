"""This module observes the process's communication, and when training waits for each call. It never waits itself.

Every c10d op passes through the dispatcher, including the ops that C++ issues for DDP and DTensor, so trainmon
registers a kernel in front of each op. If this torch does not allow that, the methods of `ProcessGroup` are wrapped.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from trainmon.engines import private
from trainmon.engines.collective_ops import OPS, RECV, SEND, Op, tensors_at
from trainmon.engines.compiler import never_compile
from trainmon.engines.distributed import ranks_of
from trainmon.engines.patches import Patches
from trainmon.utils.signal_handlers import SuppressOwn
from trainmon.utils.weak import WeakSet

_keys_after = private.find("torch._C:_dispatch_keyset_full_after", "collectives that C++ issues")
_is_fake = private.find("torch._subclasses.fake_tensor:is_fake", "collectives in compiled code", lambda _: False)
_BATCHES = "batched collectives"
private.find_distributed("torch.distributed:ProcessGroup._start_coalescing", _BATCHES)
private.find_distributed("torch.distributed:ProcessGroup._end_coalescing", _BATCHES)


@dataclass(eq=False)
class CollectiveCall:
    """A `CollectiveCall` describes one communication call. Every rank in the call gives it the same `group` label.

    `work` is set once the call has been issued, and stays None if there is nothing to wait for.
    """

    op: str
    group: str
    group_name: str
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    work: Any = None

    def has_finished(self) -> bool:
        """Return whether the outputs are ready.

        Gloo completes the future just before the work, so the future counts too. It counts only on the CPU, since on an
        accelerator a future is done before its result is.
        """
        if self.work.is_completed():
            return True
        with SuppressOwn(RuntimeError):  # Some `Work` objects have no future.
            return all(tensor.is_cpu for tensor in self.outputs) and bool(self.work.get_future().done())
        return False


class CollectiveListener(Protocol):
    """A `CollectiveListener` is notified before and after each communication call and each wait."""

    def on_call(self, call: CollectiveCall) -> None: ...

    def on_return(self) -> None: ...

    def on_issued(self, call: CollectiveCall) -> None:
        """Note that `call`, or the coalesced batch that holds it, has been issued. A failed call has no outputs."""

    def on_wait(self) -> None: ...

    def on_waited(self, what: Any) -> None:
        """Note the end of a wait. `what` is the `Work` or a functional collective's output, or None on failure."""


class CollectiveInterceptor:
    """A `CollectiveInterceptor` reports c10d calls to its listeners, and is installed only while it has any.

    `sees_all` is false if it had to wrap the methods of `ProcessGroup`, which misses the calls that C++ issues.
    """

    def __init__(self) -> None:
        self.sees_all = True
        self._listeners: WeakSet[CollectiveListener] = WeakSet()
        self._patches = Patches()
        self._libraries: list[Any] = []
        self._labels: dict[str, str] = {}
        self._takes_any_source: set[str] = set()
        # For each group, this dict collects the calls of a coalesced batch, which NCCL will launch as one.
        self._batches: dict[str, list[CollectiveCall]] = {}

    def listen(self, listener: CollectiveListener) -> None:
        if not self._listeners:
            self._uninstall()  # The listeners of a monitor that was never closed may have been freed.
            self._install()
        self._listeners.add(listener)

    def stop_listening(self, listener: CollectiveListener) -> None:
        self._listeners.discard(listener)
        if not self._listeners:
            self._uninstall()

    def _install(self) -> None:
        for function in (self._through_dispatcher, self._through_method, self._wait):
            never_compile(function.__code__)
        self._labels.clear()
        self._takes_any_source.clear()
        self._batches.clear()
        try:
            self._stand_before_operators()
            self.sees_all = True
        except (AttributeError, TypeError, RuntimeError):
            self._uninstall()
            self.sees_all = False
            for op in OPS:
                for name in filter(partial(hasattr, dist.ProcessGroup), op.methods):
                    self._patches.wrap(dist.ProcessGroup, name, partial(self._through_method, op))
        self._patches.wrap(dist.Work, "wait", self._wait)
        if private.has_all(_BATCHES):
            self._patches.after(dist.ProcessGroup, "_start_coalescing", self._begin_batch)
            self._patches.wrap(dist.ProcessGroup, "_end_coalescing", self._end_batch)

    def _uninstall(self) -> None:
        self._patches.remove()
        while self._libraries:
            self._libraries.pop()._destroy()

    def _stand_before_operators(self) -> None:
        below = _keys_after(torch.DispatchKey.BackendSelect)
        unboxing = dist.ProcessGroup.unbox, dist.Work.unbox

        def register(namespace: str, name: str, kernel: Callable[..., Any]) -> None:
            operator = getattr(getattr(torch.ops, namespace), name).default
            self._libraries.append(torch.library.Library(namespace, "IMPL"))

            def enter(keys: Any, *args: Any) -> Any:
                return kernel(partial(operator.redispatch, keys & below), *args)

            never_compile(enter.__code__)
            self._libraries[-1].impl(name, enter, "BackendSelect", with_keyset=True)

        for op in OPS:
            for name in op.operators:
                register("c10d", name, partial(self._through_dispatcher, op, *unboxing))
        register("_c10d_functional", "wait_tensor", self._wait)

    def _through_dispatcher(self, op: Op, as_group: Any, as_work: Any, run: Callable[..., Any], *args: Any) -> Any:
        def describe() -> CollectiveCall | None:
            at = next(index for index, value in enumerate(args) if isinstance(value, torch.ScriptObject))
            return self._describe(op, as_group(args[at]), args, [value for value in args[at:] if type(value) is int])

        def work_in(result: Any) -> Any:
            return None if result is None else as_work(result[-1] if isinstance(result, tuple) else result)

        return self._pass(describe, partial(run, *args), work_in)

    def _through_method(self, op: Op, method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        given = (getattr(value, "rootRank", value) for value in (*args, *kwargs.values()))
        describe = partial(self._describe, op, group, args, [value for value in given if type(value) is int])
        return self._pass(describe, partial(method, group, *args, **kwargs), lambda work: work)

    def _pass(self, describe: Callable[[], Any], run: Callable[[], Any], work_in: Callable[[Any], Any]) -> Any:
        call, listeners = None, list(self._listeners)
        with SuppressOwn(Exception):  # The call itself will report any wrong arguments.
            call = describe()
        if call is None:
            return run()
        for listener in listeners:
            listener.on_call(call)
        outputs, call.outputs = call.outputs, []
        try:
            result = run()
            with SuppressOwn(Exception):
                call.work, call.outputs = work_in(result), outputs
            return result
        finally:
            if call.group_name in self._batches:
                self._batches[call.group_name].append(call)
            for listener in listeners:
                if call.group_name not in self._batches:
                    listener.on_issued(call)
                listener.on_return()

    def _begin_batch(self, group: Any, *_: Any) -> None:
        self._batches[group.group_name] = []

    def _end_batch(self, method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        batch = self._batches.pop(group.group_name, [])
        work = method(group, *args, **kwargs)
        for call in batch:
            call.work = work
            for listener in self._listeners:
                listener.on_issued(call)
        return work

    def _describe(self, op: Op, group: Any, args: tuple[Any, ...], numbers: list[int]) -> CollectiveCall | None:
        """Describe a call, or return None if it has meta or fake tensors, as it does while a compiler traces.

        `numbers` holds the call's integer arguments, which begin with the root, or with the peer and the tag.
        """
        sides = {"input": tensors_at(args, op.inputs), "output": tensors_at(args, op.outputs)}
        if any(one.is_meta or _is_fake(one) for one in itertools.chain(*sides.values())):
            return None
        if op.rooted and numbers[0] != group.rank():
            sides[op.rooted] = []
        name = group.group_name
        if name not in self._labels:
            self._labels[name] = f"{name[:8]} [{_format(ranks_of(group))}]"
        label = self._labels[name]
        if op.name in (SEND, RECV):
            label += self._channel(op, group, numbers)
        return CollectiveCall(op.name, label, name, sides["input"], sides["output"])

    def _channel(self, op: Op, group: Any, numbers: list[int]) -> str:
        *peers, tag = numbers
        if not peers:  # After a receive from any source, receives can no longer be matched with their sends.
            self._takes_any_source.add(group.group_name)
        is_known = op.name == SEND or group.group_name not in self._takes_any_source
        ends = dist.get_rank(), dist.get_global_rank(group, peers[0]) if is_known else "any"
        return " {} to {}".format(*ends[:: 1 if op.name == SEND else -1]) + (f" tag {tag}" if tag else "")

    def _wait(self, wait: Callable[..., Any], what: Any, *args: Any, **kwargs: Any) -> Any:
        listeners, finished = list(self._listeners), None
        for listener in listeners:
            listener.on_wait()
        try:
            result = wait(what, *args, **kwargs)
            finished = what
            return result
        finally:
            for listener in listeners:
                listener.on_waited(finished)


def _format(ranks: tuple[int, ...]) -> str:
    """Format `ranks` briefly, as in `0 1`, `0-7` or `1-63 by 2`."""
    strides = {later - earlier for earlier, later in itertools.pairwise(ranks)}
    if len(ranks) < 3 or len(strides) > 1:
        return " ".join(map(str, ranks))
    return f"{ranks[0]}-{ranks[-1]}" + ("" if strides == {1} else f" by {strides.pop()}")


# The dispatcher takes one kernel per op, so all monitors of a process share one interceptor.
INTERCEPTOR = CollectiveInterceptor()
