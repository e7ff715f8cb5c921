//go:build !linux

package buffer

func discard([]byte) {}
