package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// path is one way to the broker.
type path struct {
	name, address string
	process       *realkafka.Process // nil for the direct one
}

const firstBatchfit = 3

// makePaths returns the direct path, HAProxy, HAProxy with splice, the other batchfit if there is one, and batchfit
// without a journal and with one.
func makePaths(dir, broker string) ([]*path, error) {
	paths := []*path{{name: "direct", address: broker}}
	add := func(name, address string, args ...string) {
		paths = append(paths, &path{name, address, &realkafka.Process{Args: args, Address: address, LogFile: filepath.Join(dir, name+".log")}})
	}
	for _, variant := range [][2]string{{"HAProxy", ""}, {"HAProxy, splice", "option splice-request\n option splice-response"}} {
		address, file := realkafka.FreeAddress(0), filepath.Join(dir, variant[0]+".cfg")
		config := fmt.Sprintf("global\n tune.bufsize 262144\n maxconn 200\ndefaults\n mode tcp\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n %s\n"+
			"listen kafka\n bind %s\n server broker %s\n", variant[1], address, broker)
		if err := os.WriteFile(file, []byte(config), 0o644); err != nil {
			return nil, err
		}
		add(variant[0], address, "haproxy", "-db", "-f", file)
	}
	if *product == "" {
		*product = filepath.Join(dir, "batchfit")
		build := exec.Command("go", "build", "-trimpath", "-ldflags=-s -w", "-o", *product, "./cmd/batchfit")
		build.Env = append(os.Environ(), "CGO_ENABLED=0") // as it is released
		if out, err := build.CombinedOutput(); err != nil {
			return nil, fmt.Errorf("building batchfit: %w\n%s", err, out)
		}
	}
	// The journal is set by a variable, which a release without one ignores.
	for _, variant := range [][3]string{{"other batchfit", *other, filepath.Join(dir, "other")}, {"batchfit, no journal", *product, "none"}, {"batchfit", *product, filepath.Join(dir, "state")}} {
		if variant[1] != "" {
			address := realkafka.FreeAddress(97)
			add(variant[0], address, "env", "BATCHFIT_STATE="+variant[2], variant[1], "serve", "--brokers", broker, "--listen", address, "--admin", realkafka.FreeAddress(0))
		}
	}
	return paths, nil
}

func (p *path) start() error {
	if p.process == nil {
		return nil
	}
	return p.process.Restart(os.Kill)
}

func (p *path) stop() {
	if p.process != nil {
		p.process.Stop(os.Kill)
	}
}

// cpu returns the time that the path's process has run, in user and kernel mode.
func (p *path) cpu() time.Duration {
	if p.process == nil {
		return 0
	}
	return p.process.CPU()
}

// memory returns a field of the process's status, in bytes.
func (p *path) memory(field string) float64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.process.PID()))
	_, rest, _ := strings.Cut(string(status), field+":")
	var kibibytes float64
	_, _ = fmt.Sscan(rest, &kibibytes)
	return kibibytes * 1024
}

// cpuOf returns the microseconds of CPU that one call of work takes.
func cpuOf(work func(), duration time.Duration) float64 {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	work()
	before, calls := realkafka.RunTime("/proc/thread-self/schedstat"), 0
	for end := time.Now().Add(duration); time.Now().Before(end); calls++ {
		work()
	}
	return float64((realkafka.RunTime("/proc/thread-self/schedstat") - before).Microseconds()) / float64(calls)
}
