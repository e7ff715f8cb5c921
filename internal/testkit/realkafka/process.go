package realkafka

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"time"
)

// Process is a child process that can be stopped and started again. It does not outlive the test binary.
type Process struct {
	// Args is the command line. Output is appended to the file LogFile.
	Args    []string
	LogFile string
	// Address accepts connections once the process is up.
	Address string

	cmd    *exec.Cmd
	exited chan struct{}
}

// Start starts the process, without waiting for it to be up.
func (p *Process) Start() error {
	log, err := os.OpenFile(p.LogFile, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := Command(p.Args[0], p.Args[1:]...)
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	p.cmd, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	return nil
}

// WaitUp waits until Address accepts connections.
func (p *Process) WaitUp() error {
	for deadline := time.Now().Add(2 * time.Minute); time.Now().Before(deadline); {
		if conn, err := net.Dial("tcp", p.Address); err == nil {
			return conn.Close()
		}
		select {
		case <-p.exited:
			return fmt.Errorf("%s ended at its start:\n%s", p.Args[0], p.Output(4000))
		case <-time.After(20 * time.Millisecond):
		}
	}
	return fmt.Errorf("%s did not open %s:\n%s", p.Args[0], p.Address, p.Output(4000))
}

// PID returns the id of the process that was last started.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// CPU returns the time that the process has run, in user and kernel mode. It needs Linux.
func (p *Process) CPU() time.Duration {
	return RunTime(fmt.Sprintf("/proc/%d/task/*/schedstat", p.PID()))
}

// RunTime sums the time in the schedstat files that match a pattern.
func RunTime(pattern string) (total time.Duration) {
	files, _ := filepath.Glob(pattern)
	for _, file := range files {
		text, _ := os.ReadFile(file)
		var nanoseconds int64
		_, _ = fmt.Sscan(string(text), &nanoseconds)
		total += time.Duration(nanoseconds)
	}
	return total
}

// Output returns the last bytes of what the process has written.
func (p *Process) Output(most int) string {
	log, _ := os.ReadFile(p.LogFile)
	return string(log[max(len(log)-most, 0):])
}

// Stop sends a signal and waits for the process to end.
func (p *Process) Stop(signal os.Signal) {
	if p.cmd != nil {
		_ = p.cmd.Process.Signal(signal)
		<-p.exited
	}
}

// Restart is Stop, Start and WaitUp.
func (p *Process) Restart(signal os.Signal) error {
	p.Stop(signal)
	if err := p.Start(); err != nil {
		return err
	}
	return p.WaitUp()
}

// QuickStart is the flag that keeps a short-lived JVM from spending its time on optimizing.
const QuickStart = "-XX:TieredStopAtLevel=1"

// Java returns the command line of a small JVM that starts quickly. Verifying released jars would take a fifth of its start.
func Java(classpath string, args ...string) []string {
	return append([]string{"java", "-Xmx512m", QuickStart, "-XX:+UseSerialGC", "-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote", "-cp", classpath}, args...)
}
