// Prints what Go's runtime says of each address of some functions: the offset from outer, then the
// function, file and line of each frame there. With an argument it spins for so many turns.
package main

import (
	"os"
	"reflect"
	"runtime"
	"strconv"
)

var sink uint64

func scramble(x uint64) uint64 { sink = x; return x*31 + sink }

func twice(x uint64) uint64 { return scramble(scramble(x) + 1) }

//go:noinline
func outer(count int) {
	x := uint64(1)
	for i := 0; i < count; i++ {
		x = twice(x)
	}
}

func main() {
	if len(os.Args) > 1 {
		count, _ := strconv.Atoi(os.Args[1])
		outer(count)
		return
	}
	base := reflect.ValueOf(outer).Pointer()
	for _, function := range []any{outer, strconv.ParseUint, runtime.GC} {
		start := reflect.ValueOf(function).Pointer()
		for pc := start; runtime.FuncForPC(pc+1).Entry() == start; pc++ {
			print(int64(pc - base))
			frames := runtime.CallersFrames([]uintptr{pc + 1})
			frame, _ := frames.Next()
			println("", frame.Function, frame.File, frame.Line)
		}
	}
}
