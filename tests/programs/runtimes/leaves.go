// Spends its time in leaves that have no frame, and in the collector, which changes stacks.
package main

import (
	"runtime"
	"time"
)

var sink uint64
var from, to = make([]byte, 1<<20), make([]byte, 1<<20)

//go:noinline
func leaf(n uint64) uint64 { return n*3 + 1 }

//go:noinline
func looper() {
	for i := 0; i < 100000; i++ {
		small()
	}
}

//go:noinline
func small() { sink = leaf(sink) }

//go:noinline
func copier() { copy(to, from); sink++ }

func main() {
	for start := time.Now(); time.Since(start) < 700*time.Millisecond; {
		looper()
		copier()
		runtime.GC()
	}
}
