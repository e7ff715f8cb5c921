package main

import (
	"crypto/tls"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// path is one way to the broker.
type path struct {
	name, address string
	tls           *tls.Config        // nil without TLS
	process       *realkafka.Process // nil for the direct one
}

// paths are all the ways to one broker.
type paths struct {
	// references are the direct path, HAProxy and, without TLS, HAProxy with splice.
	references []*path
	// batchfits end with the one that has its default journal.
	batchfits []*path
	// offloading is that one with a folder as its store.
	offloading *path
}

func (p paths) defaultBatchfit() *path { return p.batchfits[len(p.batchfits)-1] }

func (p paths) haproxy() *path { return p.references[1] }

// security is what each party needs for TLS on both sides of the proxy. The zero value is no TLS.
type security struct {
	client, broker             *tls.Config
	haproxyBind, haproxyServer string
	flags                      []string
}

func newSecurity(dir string) (security, error) {
	const host = "127.0.0.1"
	ca, err := k.NewIdentity(dir, "ca", "", nil)
	if err != nil {
		return security{}, err
	}
	server, err := k.NewIdentity(dir, "server", host, ca)
	if err != nil {
		return security{}, err
	}
	const cipher = " ciphersuites TLS_AES_128_GCM_SHA256" // Go's choice; OpenSSL's would cost HAProxy more
	s := security{
		client: ca.Trust(), broker: &tls.Config{Certificates: []tls.Certificate{server.Certificate}},
		haproxyBind: "ssl crt " + server.BothFile + cipher, haproxyServer: "ssl verify required ca-file " + ca.CertFile + cipher,
		flags: []string{"--tls-cert", server.CertFile, "--tls-key", server.KeyFile, "--broker-tls-ca", ca.CertFile},
	}
	s.client.ServerName = host
	return s, nil
}

func buildProduct(dir string) error {
	*product = filepath.Join(dir, "batchfit")
	build := exec.Command("go", "build", "-trimpath", "-ldflags=-s -w", "-o", *product, "./cmd/batchfit")
	build.Env = append(os.Environ(), "CGO_ENABLED=0") // as it is released
	if out, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("building batchfit: %w\n%s", err, out)
	}
	return nil
}

// makePaths starts a sink, and describes the processes in front of it. Their files go in a new folder under dir.
func makePaths(dir string, s security) (all paths, err error) {
	if dir, err = os.MkdirTemp(dir, "paths"); err != nil {
		return all, err
	}
	sink, err := startSink(s.broker)
	if err != nil {
		return all, err
	}
	broker := sink.Addr().String()
	through := func(name, address string, args ...string) *path {
		return &path{name, address, s.client, &realkafka.Process{Args: args, Address: address, LogFile: filepath.Join(dir, name+".log")}}
	}

	all.references = []*path{{name: "direct", address: broker, tls: s.client}}
	haproxies := [][2]string{{"HAProxy", ""}}
	if s.client == nil {
		haproxies = append(haproxies, [2]string{"HAProxy, splice", "option splice-request\n option splice-response"})
	}
	for _, variant := range haproxies {
		address, file := realkafka.FreeAddress(0), filepath.Join(dir, variant[0]+".cfg")
		config := fmt.Sprintf("global\n tune.bufsize 262144\n maxconn 200\ndefaults\n mode tcp\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n %s\n"+
			"listen kafka\n bind %s %s\n server broker %s %s\n", variant[1], address, s.haproxyBind, broker, s.haproxyServer)
		if err := os.WriteFile(file, []byte(config), 0o644); err != nil {
			return all, err
		}
		all.references = append(all.references, through(variant[0], address, "haproxy", "-db", "-f", file))
	}

	// The journal is set by a variable, which a release without one ignores.
	serve := func(name, binary, state string, flags ...string) *path {
		address := realkafka.FreeAddress(97)
		args := []string{"env", "BATCHFIT_STATE=" + state, binary, "serve", "--brokers", broker, "--listen", address, "--admin", realkafka.FreeAddress(0)}
		return through(name, address, slices.Concat(args, s.flags, flags)...)
	}
	add := func(name, binary, state string) { all.batchfits = append(all.batchfits, serve(name, binary, state)) }
	if *other != "" {
		add("other batchfit", *other, filepath.Join(dir, "other"))
	}
	add("batchfit, no journal", *product, "none")
	if *journalTopic {
		add("batchfit, journal in Kafka", *product, "kafka://journal")
	}
	add("batchfit", *product, filepath.Join(dir, "state"))
	all.offloading = serve("batchfit, offload on", *product, filepath.Join(dir, "offloading-state"), "--offload", filepath.Join(dir, "store"))
	return all, nil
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
