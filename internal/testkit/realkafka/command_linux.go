package realkafka

import (
	"os/exec"
	"syscall"
)

// Command is exec.Command for a process that is killed if the test binary ends first.
func Command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}
