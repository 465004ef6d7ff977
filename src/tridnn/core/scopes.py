"""Which `options` blocks apply to a call: those of its thread, of the one that it works for, and of its forward pass.

A thread with a block of its own sees no other thread's. Any other thread but the main one may be working for someone:
it follows the main thread's blocks, and keeps every promise of determinism that is open in the process.

A backward pass finds its forward pass's blocks through the autograd node that is running. Each thread numbers the nodes
that it records, so its blocks are ranges of numbers. That costs a call nothing, and covers compiled and checkpointed
regions. A node does not tell its thread, so those of our operators carry a tag unless they are the main thread's.
"""

from __future__ import annotations

import bisect
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

from torch import Tensor
from torch.autograd.graph import Node

from tridnn.core import compat

OptionValue = bool | int | str | None
Changes = tuple[tuple[str, OptionValue], ...]  # outermost first
History = tuple[tuple[int, Changes], ...]  # a thread's blocks, each from a node number on

PROMISES = ("deterministic", "batch_invariant")
_TAG = "tridnn"
_MAX_HISTORY = 1024


class Block(Protocol):
    def changes(self) -> Changes: ...


class Scopes(NamedTuple):
    """The state of all threads, replaced whole at each change so that readers need no lock."""

    process: Changes = ()  # from `enable(...)`
    threads: dict[int, Changes] = {}  # noqa: RUF012 - by thread id: the threads with an open block
    workers: Changes = ()  # what the threads with no block follow
    had_blocks: bool = False


state = Scopes()
histories: weakref.WeakKeyDictionary[threading.Thread, History] = weakref.WeakKeyDictionary()
listeners: list[Callable[[], None]] = []  # called after each change, under the lock
lock = threading.RLock()
_blocks: dict[int, list[Block]] = {}


def main_thread_id() -> int:
    return threading.main_thread().ident or 0


def changes_in_force() -> Changes:
    now = state
    if not now.had_blocks:
        return now.process
    thread, forward = threading.get_ident(), ()  # type: int, Changes
    if (node := compat.current_node()) is not None:
        caller = _backward_caller()
        owner, forward = _metadata(node).get(_TAG) or _recorded(caller, compat.node_number(node))
        thread = owner if owner in now.threads and caller.ident not in now.threads else caller.ident or 0
    return now.process + forward + now.threads.get(thread, () if thread == main_thread_id() else now.workers)


def changes_of(node: Node) -> Changes:
    """The blocks that a node was recorded in, as the thread that is about to call `backward` finds them."""
    return (_metadata(node).get(_TAG) or _recorded(threading.current_thread(), compat.node_number(node)))[1]


def needs_tags() -> bool:
    """Whether a node that is recorded now cannot be known by its number."""
    return state.had_blocks and (threading.get_ident() != main_thread_id() or compat.current_node() is not None)


def tag(result: Tensor) -> None:
    """Leaves the blocks in force on the node that made `result`."""
    if result.grad_fn is not None:
        _metadata(result.grad_fn)[_TAG] = threading.get_ident(), changes_in_force()[len(state.process) :]


def set_for_process(changes: Changes) -> None:
    with lock:
        _publish(state._replace(process=tuple(dict(changes).items())))


def open_block(block: Block) -> None:
    with lock:
        _blocks.setdefault(threading.get_ident(), []).append(block)
        _blocks_changed()


def close_block(block: Block) -> None:
    with lock:
        # Coroutines close their blocks in any order, and a generator may be finished by another thread.
        thread = next(each for each in (threading.get_ident(), *_blocks) if block in _blocks.get(each, ()))
        own = _blocks[thread]
        del own[len(own) - 1 - own[::-1].index(block)]
        if not own:
            del _blocks[thread]
        _blocks_changed()


def _blocks_changed() -> None:
    threads = {thread: sum((block.changes() for block in own), ()) for thread, own in _blocks.items()}
    promises = tuple((name, True) for name in PROMISES if any(dict(own).get(name) for own in threads.values()))
    number, own = compat.next_node_number(), threads.get(threading.get_ident(), ())
    history = histories.get(threading.current_thread(), ())
    history = history[:-1] if history and history[-1][0] == number else history[-_MAX_HISTORY:]
    is_new = own != (history[-1][1] if history else ())
    histories[threading.current_thread()] = (*history, (number, own)) if is_new else history
    _publish(Scopes(state.process, threads, threads.get(main_thread_id(), ()) + promises, had_blocks=True))


def _publish(new: Scopes) -> None:
    global state
    state = new
    for listener in listeners:
        listener()


def _metadata(node: Node) -> dict[str, tuple[int, Changes]]:
    return cast(dict[str, tuple[int, Changes]], node.metadata)


def _backward_caller() -> threading.Thread:
    """The thread that called `backward`. For a GPU, autograd's own thread does the work while that one waits."""
    main = threading.main_thread()
    if len(histories) == 1 and main in histories:  # every other thread follows it
        return main
    waiting = compat.threads_in_backward()
    known = {thread.ident: thread for thread in threading.enumerate() if thread.ident in waiting}
    candidates = (threading.get_ident(), main.ident, *known)
    return next((known[each] for each in candidates if each in known), main)


def _recorded(caller: threading.Thread, node_number: int) -> tuple[int, Changes]:
    """An untagged node's thread and blocks. It is the caller's, or if that never had a block, the main thread's."""
    owner = caller if caller in histories else threading.main_thread()
    history = histories.get(owner, ())
    place = bisect.bisect_right(history, node_number, key=lambda entry: entry[0])
    return owner.ident or 0, history[place - 1][1] if place else ()
