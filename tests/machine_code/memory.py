"""Global and shared memory, which check every access. Data is bytes, with a row for each thread that takes part."""

import dataclasses

import numpy as np

WARP = 32
CHUNK = 16  # The bytes that tensor cores read at a time, and the most that a thread writes.
_SPACING = 2**40  # Between buffers, so that an address tells which one a stray access began from.
_NOBODY, _SEVERAL, _COPY_ENGINE = -1, -2, 2**14


class Fault(AssertionError):
    """A kernel did what could crash on a GPU, hang, or give a wrong result."""


def require(condition, complaint):
    if not condition:
        raise Fault(complaint)


def _rows(array, size):
    return array[: array.size - array.size % size].reshape(-1, size)


def _row_numbers(offsets, size, limit):
    require(int(offsets.max()) + size <= limit, "access out of bounds")
    require(not (offsets & (size - 1)).any(), "misaligned access")
    return (offsets // size).astype(np.intp)


def _write(array, where, data):
    rows = _rows(array, data.shape[1])
    rows[where] = data
    require((rows[where] == data).all(), "threads stored different values at one address")


class GlobalMemory:
    def __init__(self, operands, results):
        self._bytes = [array.reshape(-1).view(np.uint8) for array in (*operands, *results)]
        # Which program wrote each byte of a result, modulo 255, and 0 for none. Untouched pages cost nothing.
        self._writers = [None] * len(operands) + [np.zeros(array.nbytes, np.uint8) for array in results]

    def address(self, buffer):
        return np.uint64((buffer + 1) * _SPACING)

    def is_written(self, buffer):
        return self._writers[buffer].all()

    def _locate(self, addresses, size):
        buffer = (int(addresses[0]) + _SPACING // 2) // _SPACING - 1
        require(0 <= buffer < len(self._bytes), "access out of bounds")
        return buffer, _row_numbers(addresses - self.address(buffer), size, self._bytes[buffer].size)

    def load(self, program, addresses, size):
        buffer, where = self._locate(addresses, size)
        if (writers := self._writers[buffer]) is not None:
            require((_rows(writers, size)[where] == program % 255 + 1).all(), "reads output that it has never written")
        return _rows(self._bytes[buffer], size)[where]

    def store(self, program, addresses, data):
        buffer, where = self._locate(addresses, data.shape[1])
        require(self._writers[buffer] is not None, "stores to an input")
        writers, mark = _rows(self._writers[buffer], data.shape[1]), program % 255 + 1
        require(((writers[where] == 0) | (writers[where] == mark)).all(), "two programs store to one address")
        writers[where] = mark
        _write(self._bytes[buffer], where, data)


class _Accesses:
    """Who has read and written each byte since they last synchronized."""

    def __init__(self, size, complaint):
        self._complaint, self._logs = complaint, np.full((2, size), _NOBODY, np.int16)

    def clear(self):
        self._logs.fill(_NOBODY)

    def forget_writes(self, where, size):
        _rows(self._logs[0], size)[where] = _NOBODY

    def require_no_writes(self, where, size):
        require((_rows(self._logs[0], size)[where] == _NOBODY).all(), self._complaint)

    def add_reads_by_all(self, where, size):
        _rows(self._logs[1], size)[where] = _SEVERAL

    def add(self, who, where, size, writes):
        who = who[:, None]
        writers, readers = (_rows(log, size) for log in self._logs)
        for log in (writers, readers) if writes else (writers,):
            others = log[where]
            require(((others == _NOBODY) | (others == who)).all(), self._complaint)
        log = writers if writes else readers
        before = log[where]
        mine = np.where((before == _NOBODY) | (before == who), who, _SEVERAL)
        log[where] = mine
        log[where[(log[where] != mine).any(1)]] = _SEVERAL  # Rows that several share in this very access.


@dataclasses.dataclass
class _Mbarrier:
    arrivals: int
    phase: int = 0
    arrived: int = 0
    expected_bytes: int = 0
    copies: list = dataclasses.field(default_factory=list)


class SharedMemory:
    """An asynchronous copy may land at any time up to its wait, so until then nothing may touch its destination.

    Likewise a wgmma may read at any time up to its wait. It reads through the async proxy, which sees what threads
    wrote only after a proxy fence. That may come before the barrier or after it.
    """

    def __init__(self, size):
        self._bytes = np.zeros(size, np.uint8)
        self._written, self._in_flight, self._unfenced = np.zeros((3, size), bool)
        self._reads_in_flight = np.zeros(size // CHUNK + 1, np.int32)
        self._by_warp = _Accesses(size, "no barrier between two warps' accesses to shared memory")
        self._by_thread = _Accesses(size, "no barrier between two threads' accesses to shared memory")
        self._groups, self._mbarriers = [[]], {}

    def synchronize(self):
        self._by_warp.clear()
        self._by_thread.clear()

    def synchronize_warps(self):
        self._by_thread.clear()

    def _touch(self, threads, addresses, size, writes):
        where = _row_numbers(addresses, size, self._bytes.size)
        require(not _rows(self._in_flight, size)[where].any(), "touches the destination of a copy before its wait")
        self._by_warp.add(threads // WARP, where, size, writes)
        self._by_thread.add(threads, where, size, writes)
        if writes:
            require(not self._reads_in_flight[addresses // CHUNK].any(), "writes a factor of a wgmma before its wait")
            _rows(self._unfenced, size)[where] = True
        return where

    def load(self, threads, addresses, size):
        where = self._touch(threads, addresses, size, writes=False)
        require(_rows(self._written, size)[where].all(), "reads shared memory that was never written")
        return _rows(self._bytes, size)[where]

    def store(self, threads, addresses, data):
        where = self._touch(threads, addresses, data.shape[1], writes=True)
        _rows(self._written, data.shape[1])[where] = True
        _write(self._bytes, where, data)
        return where

    def _start(self, threads, addresses, data):
        _rows(self._in_flight, data.shape[1])[where := self.store(threads, addresses, data)] = True
        return where, data.shape[1]

    def start_copy(self, threads, addresses, data):
        self._groups[-1].append((threads, addresses, *self._start(threads, addresses, data)))

    def commit_group(self):
        self._groups.append([])

    def wait_for_groups(self, pending):
        """Each thread sees its own copies. For the others they are writes made just now."""
        while len(self._groups) > pending + 1:
            for threads, addresses, where, size in self._groups.pop(0):
                _rows(self._in_flight, size)[where] = False
                self._touch(threads, addresses, size, writes=True)

    def fence_proxies(self):
        self._unfenced.fill(False)

    def start_read(self, addresses):
        """By a wgmma. Any warp of its warpgroup may read any of these chunks."""
        where = _row_numbers(addresses, CHUNK, self._bytes.size)
        require(not _rows(self._in_flight, CHUNK)[where].any(), "touches the destination of a copy before its wait")
        require(_rows(self._written, CHUNK)[where].all(), "reads shared memory that was never written")
        self._by_warp.require_no_writes(where, CHUNK)
        require(not _rows(self._unfenced, CHUNK)[where].any(), "no proxy fence since its factor was written")
        self._reads_in_flight[where] += 1
        return _rows(self._bytes, CHUNK)[where]

    def finish_read(self, addresses):
        """A warp knows only of its own wait, so for the others these are reads made just now."""
        self._reads_in_flight[where := addresses // CHUNK] -= 1
        self._by_warp.add_reads_by_all(where, CHUNK)

    def init_mbarrier(self, threads, addresses, arrivals):
        self.store(threads, addresses, np.zeros((len(threads), 8), np.uint8))
        self._mbarriers[addresses[0]] = _Mbarrier(int(arrivals[0]))

    def _mbarrier(self, threads, addresses):
        self.load(threads, addresses, 8)  # Its initialization must be visible.
        (address,) = set(addresses)
        return self._mbarriers[address]

    def arrive(self, threads, addresses, expected_bytes):
        mbarrier = self._mbarrier(threads, addresses)
        mbarrier.arrived += len(threads)
        mbarrier.expected_bytes += int(expected_bytes.sum())

    def start_bulk_copy(self, addresses, data, mbarrier):
        self._mbarriers[mbarrier].copies.append(self._start(np.full(len(data), _COPY_ENGINE), addresses, data))

    def wait_for_mbarrier(self, threads, addresses, parities):
        """All threads wait, so all see its copies."""
        mbarrier = self._mbarrier(threads, addresses)
        require((parities == mbarrier.phase % 2).all(), "waits for the wrong phase")
        require(mbarrier.arrived == mbarrier.arrivals, "deadlock: the arrivals are not those that were promised")
        copied = sum(where.size * size for where, size in mbarrier.copies)
        require(copied == mbarrier.expected_bytes, "deadlock: the bytes are not those that were promised")
        for where, size in mbarrier.copies:
            _rows(self._in_flight, size)[where] = False
            _rows(self._unfenced, size)[where] = False  # It was written through the async proxy.
            self._by_warp.forget_writes(where, size)
            self._by_thread.forget_writes(where, size)
        self._mbarriers[addresses[0]] = _Mbarrier(mbarrier.arrivals, mbarrier.phase + 1)

    def close(self):
        require(not self._in_flight.any(), "a copy outlives its program")
