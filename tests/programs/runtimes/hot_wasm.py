import sys
import time

import wasmtime

TEXT = """
(module (func $hot_function (export "run") (param $n i64) (result i64) (local $sum i64)
  (loop $again
    (local.set $sum (i64.rem_u (i64.add (i64.mul (local.get $sum) (i64.const 31)) (local.get $n))
                               (i64.const 1000003)))
    (br_if $again (i64.ne (local.tee $n (i64.sub (local.get $n) (i64.const 1))) (i64.const 0))))
  (local.get $sum)))
"""

config = wasmtime.Config()
config.profiler = sys.argv[1]
store = wasmtime.Store(wasmtime.Engine(config))
run = wasmtime.Instance(store, wasmtime.Module(store.engine, TEXT), []).exports(store)["run"]
until = time.monotonic() + 1.5
while time.monotonic() < until:
    run(store, 1_000_000)
