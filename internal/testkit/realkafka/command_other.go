//go:build !linux

package realkafka

import "os/exec"

// Command is exec.Command. Only Linux can tie a process's life to the test binary's.
func Command(name string, args ...string) *exec.Cmd { return exec.Command(name, args...) }
