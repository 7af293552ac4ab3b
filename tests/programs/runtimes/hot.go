package main

import "time"

func hotFunction(n int) int {
	if n < 2 {
		return n
	}
	return hotFunction(n-1) + hotFunction(n-2)
}

func main() {
	for start := time.Now(); time.Since(start) < 400*time.Millisecond; {
		hotFunction(25)
	}
}
