"""Runs scenes, for any CPython from 3.8. Each prints its own stack, and when it had that.

Usage: scenes.py SECONDS SCENE...
"""

import json
import os
import sys
import threading
import time
import zlib

SECONDS = float(sys.argv[1])
NOISE = os.urandom(1 << 18)


def count():
    total = 0
    for number in range(3000):
        total += number


def hold(scene, work=count, seconds=SECONDS):
    """Works for a time under its caller's stack, and then tells of that."""
    frame, stack = sys._getframe(1), []
    while frame:
        code = frame.f_code
        stack.append([getattr(code, "co_qualname", code.co_name), code.co_filename, frame.f_lineno])
        frame = frame.f_back
    since_ns, until = time.monotonic_ns(), time.thread_time() + seconds
    while time.thread_time() < until:
        work()
    truth = {"scene": scene, "tid": threading.get_native_id(), "stack": stack}
    truth.update(since_ns=since_ns, until_ns=time.monotonic_ns())
    sys.stdout.write(json.dumps(truth) + "\n")
    sys.stdout.flush()


class Cart:
    def __init__(self):
        self.total()

    def total(self):
        def inner():
            hold("method", seconds=SECONDS / 20)

        inner()


def method():
    for _ in range(20):  # so that the calls are specialised
        Cart()


def callback():
    def key(item):
        with open("/dev/zero", "rb", buffering=0) as zeros:
            room = bytearray(1 << 20)
            hold("callback", lambda: zeros.readinto(room))

    sorted([1], key=key)


def without_gil():
    def compress():
        hold("without_gil", lambda: zlib.compress(NOISE), SECONDS / 3)

    threads = [threading.Thread(target=compress) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def generator():
    def source():
        yield hold("generator", seconds=SECONDS / 2)
        yield hold("generator", seconds=SECONDS / 2)

    def relay():
        yield from source()

    list(item for item in relay())  # noqa: C400


def coroutine():
    import asyncio  # it needs extension modules, which some builds cannot load

    async def handle():
        await asyncio.sleep(0)
        hold("coroutine", seconds=SECONDS / 2)

    async def route():
        await handle()

    async def serve():
        await asyncio.gather(route(), route())

    asyncio.run(serve())


def descend(scene, depth, call):
    """Holds at the bottom of so many functions, each of which makes this call to the next."""
    names = {"hold": hold}
    lines = [f"def level_{n}(_=0):\n    {call.format(f'level_{n + 1}')}" for n in range(depth)]
    lines.append(f"def level_{depth}(_=0):\n    hold({scene!r})")
    exec(compile("\n".join(lines), "<levels>", "exec"), names)
    sys.setrecursionlimit(10 * depth)
    names["level_0"]()


def deep():
    descend("deep", 600, "{}()")


def deep_through_c():
    depth = 300 if sys.version_info[:2] == (3, 12) else 520  # some releases allow no more
    descend("deep_through_c", depth, "next(map({}, [0]))")


def too_deep():
    descend("too_deep", 1500, "{}()")


def any_script():
    names = {"hold": hold}
    source = """
def café(): 計算()
def 計算(): 𐐨𐐩()
def 𐐨𐐩(): hold("any_script")
"""
    exec(compile(source, "/srv/données/模块🐍.py", "exec"), names)
    names["café"]()


def replaced():
    """Makes and frees functions that differ in one respect at a time."""
    addresses, rounds = set(), 60
    for n in range(rounds):
        name, file, blank = f"made_{n // 3:04}", f"<made {(n + 1) // 3:04}>", "\n" * ((n + 2) // 3)
        names = {"hold": hold}
        source = f"def {name}():\n{blank}    hold('replaced', seconds={SECONDS / rounds})"
        exec(compile(source, file, "exec"), names)
        addresses.add(id(names[name].__code__))
        names[name]()
        names.clear()
    assert len(addresses) < rounds / 2, "addresses were not reused"


def children():
    def in_child():
        hold("children", seconds=0.05)

    for _ in range(max(int(SECONDS / 0.05), 1)):
        if not os.fork():
            in_child()
            os._exit(0)
        os.wait()


def crowd():
    """Holds on the oldest of many threads, which is the last in the interpreter's list."""
    done = threading.Event()
    threading.stack_size(1 << 16)
    for _ in range(700):
        threading.Thread(target=done.wait).start()
    hold("crowd")
    done.set()


def subinterpreter():
    import _interpreters  # from 3.13

    inner = """
import time
def within():
    until = time.thread_time() + %r
    while time.thread_time() < until: sum(range(1000))
within()"""
    other = _interpreters.create()
    hold("subinterpreter", lambda: _interpreters.exec(other, inner % SECONDS), SECONDS / 2)


def flood():
    """Makes functions with long names, each of which runs for about one sample."""
    names = {"hold": hold}
    for n in range(int(SECONDS * 1000)):
        lines = [f"def f{n}_{k}_{'x' * 3000}(): f{n}_{k + 1}_{'x' * 3000}()" for k in range(9)]
        lines.append(f"def f{n}_9_{'x' * 3000}(): hold('flood', seconds=0.001)")
        exec("\n".join([*lines, f"f{n}_0_{'x' * 3000}()"]), dict(names))


def wait():
    print("{}", flush=True)
    sys.stdin.readline()


for scene in sys.argv[2:]:
    globals()[scene]()
